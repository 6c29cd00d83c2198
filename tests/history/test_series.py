"""Which points form a series."""

import pytest

from stepbench.history import series


def definition(given=(), lock="a", device="cpu", **workload):
    defaults = [name for name in workload if name not in (*given, "size", "data")]
    setting = {"lock": lock, "device": device}
    return {"workload": {"size": "small", **workload}, "setting": setting, "defaults": defaults}


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        (definition(batch=8), definition(batch=8, given=["batch"]), []),
        (definition(batch=8), definition(batch=8, rate=0.1), []),
        (definition(batch=8), definition(batch_size=8), []),
        (definition(batch=8), definition(batch=8, rate=0.5, given=["rate"]), ["rate"]),
        (definition(batch=8), definition(batch=16), ["batch"]),
        (definition(), definition(data="f00d"), ["data"]),
        (definition(data="beef"), definition(data="f00d"), ["data"]),
        (definition(), definition(size="full"), ["size"]),
        (definition(), definition(device="H100"), ["device"]),
        (definition(), definition(lock="b"), ["lock"]),
    ],
)
def test_what_breaks_a_series(old, new, changed):
    assert series.changes(old, new) == series.changes(new, old) == changed


def test_a_new_option_continues_a_series_until_its_default_changes():
    points = [definition(), definition(rate=1), definition(rate=2), definition(rate=1)]
    assert series.split(points) == ["1: rate=1", "1: rate=1", "2: rate=2", "1: rate=1"]


def test_names_are_safe_in_pages_and_paths():
    assert series.key('a<b>/c("#)/lr0.1', "time") == "a~3cb~3e.c~28~22~23~29.lr0.1.time"
