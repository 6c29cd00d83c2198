from types import SimpleNamespace

import pytest

from stepbench.compare import room
from stepbench.compare.comparison import Comparison, Observed, Pair
from stepbench.core.record import Result
from stepbench.gate import running
from stepbench.host.memory import available_bytes

GIB = 1 << 30


@pytest.mark.parametrize(
    ("differs", "wanted"),
    [
        ({}, 3),
        ({"device": "cpu"}, 1),
        ({"on_card": 15}, 2),
        ({"on_card": 30}, 1),
        ({"on_host": 12}, 2),
        ({"cores": 4}, 1),
        ({"ranks": 2}, 2),
        ({"strangers": 1}, 1),
    ],
)
def test_as_many_pairs_start_together_as_the_machine_has_room_for(differs, wanted, monkeypatch):
    given = {"device": "cuda", "on_card": 4, "on_host": 2, "cores": 16, "ranks": 1, "strangers": 0} | differs
    monkeypatch.setattr(room, "cores", lambda: range(given["cores"]))
    monkeypatch.setattr(room, "available_bytes", lambda: 64 * GIB)
    result = Result(
        "script",
        script=["python", "train.py"],
        device={"type": given["device"], "bytes": 80 * GIB},
        memory={"reserved": given["on_card"] * GIB},
        workload={"ranks": given["ranks"]},
        conditions={"other_gpu_processes": given["strangers"]},
    )
    run = Observed([1.0], host_bytes=given["on_host"] * GIB)
    assert room.pairs_at_once(Comparison(result, result)) == 1
    assert room.pairs_at_once(Comparison(result, result, [Pair(run, run, 1)])) == wanted


@pytest.mark.parametrize(
    ("training", "set_up", "wanted"),
    [(4, 1, (3, 0)), (15, 1, (2, 1)), (15, 4, (2, 0)), (30, 1, (1, 2)), (30, None, (1, 0)), (40, 1, (1, 0))],
)
def test_more_pairs_wait_set_up_where_that_fits_on_the_card(training, set_up, wanted, monkeypatch):
    monkeypatch.setattr(room, "cores", lambda: range(16))
    result = Result("toy", device={"type": "cuda", "bytes": 80 * GIB}, memory={"reserved": training * GIB})
    run = Observed([1.0], set_up_bytes=set_up and set_up * GIB)
    comparison = Comparison(result, result, [Pair(run, run, 1)])
    warm = room.pairs_at_once(comparison)
    assert (warm, room.pairs_in_waiting(comparison, warm)) == wanted


@pytest.mark.parametrize(
    ("alone", "first_seconds", "rounds"),
    [("never", 52, [3, 1, 2]), ("always", 20, [2, 1, 1, 2]), ("never", 90, [2, 1, 1, 2])],
)
def test_a_gate_starts_the_pairs_that_a_verdict_needs_and_the_budget_allows(
    alone, first_seconds, rounds, monkeypatch
):
    monkeypatch.setattr(room, "pairs_in_waiting", lambda case, warm: 1)
    prepared = SimpleNamespace(alone={("toy", role): alone for role in ("base", "head")})
    case = SimpleNamespace(name="toy", pairs=[SimpleNamespace(wall_seconds=first_seconds)])
    for wanted in rounds:
        fit = running._pairs_that_fit(case, 180 - first_seconds)
        assert int(min(running._pairs_to_start(prepared, case, at_once=2), fit)) == wanted
        case.pairs += [SimpleNamespace(wall_seconds=8)] * wanted


def test_a_containers_limit_counts_and_its_cached_files_do_not(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 300\nfile 600\nshmem 100\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert available_bytes(tmp_path) == 600
    (tmp_path / "memory.max").write_text("max\n")
    assert available_bytes(tmp_path) > 1 << 20
