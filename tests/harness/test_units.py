"""The harness's small parts, in this process."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import pytest
import torch

import stepbench
from stepbench.core import files, options, record, stats, units
from stepbench.core.project import matches, may_hold
from stepbench.host import gpu
from stepbench.measure import conditions
from stepbench.report import run_table
from stepbench.worker import outputs, workload


@dataclass(frozen=True)
class Options:
    batch: int = stepbench.option(64, small=8, minimum=1)
    share: float = stepbench.option(0.5, maximum=1)
    fused: bool = stepbench.option(True, workload=False)
    mode: Literal["none", "graphs"] | None = None
    sizes: tuple[int, ...] = (1, 2)
    data: Path | None = None


def test_options_are_typed_and_sized():
    given = {"share": "1/4", "fused": "False", "mode": "none", "sizes": "8, 6", "data": "x", "other": "1"}
    chosen = options.resolve(Options, "smoke", given, Path("/home"))
    assert chosen == Options(8, 0.25, False, "none", (8, 6), Path("/home/x"))
    assert options.resolve(Options, "full", {}) == Options()
    assert set(options.values(chosen, workload_only=True)) == {"batch", "share", "mode", "sizes"}


def test_several_paths_count_in_the_workload_by_their_content(tmp_path):
    @dataclass
    class Shards:
        shards: tuple[Path, ...] = ()

    def described(text):
        chosen = options.resolve(Shards, "full", {"shards": text}, tmp_path)
        return workload.describe(stepbench.Context(device=None, options=chosen), "tok", stepbench.Step(print))

    for name, content in {"a": "1", "b": "2", "copy": "2", "other": "3"}.items():
        (tmp_path / name).write_text(content)
    assert described("a,b") == described("a,copy") != described("a,other")


@pytest.mark.parametrize(
    "text",
    [
        "batch=1.5",
        "batch=0",
        "share=nan",
        "share=1/0",
        "share=2",
        "fused=maybe",
        "mode=x",
        "sizes=1,a",
        "data=",
    ],
)
def test_a_bad_option_is_named(text):
    with pytest.raises(stepbench.BadInput, match=f"-u {text}: "):
        options.resolve(Options, "full", options.split_assignments([text]))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("lm", True),
        ("lm/train/", True),
        ("*/tuned", True),
        ("l?/tr*", True),
        ("lm/tr", False),
        ("train", False),
    ],
)
def test_a_name_is_whole_parts_or_a_glob(pattern, expected):
    assert matches("lm/train/tuned", pattern) == expected
    assert may_hold("lm", pattern) or not expected


@pytest.mark.parametrize("n", [6, 11, 60])
def test_the_medians_interval_covers(n):
    rng = random.Random(n)
    intervals = [stats.median_interval([rng.lognormvariate(0, 1) for _ in range(n)]) for _ in range(2000)]
    assert 0.95 <= sum(low <= 1 <= high for low, high in intervals) / 2000 < 0.995
    assert stats.median_interval([1, 2, 3, 4, 5]) is None


@pytest.mark.parametrize("n", [6, 40, 400])
def test_the_means_interval_covers(n):
    rng = random.Random(n)
    intervals = [stats.mean_interval([rng.gauss(10, 1) for _ in range(n)]) for _ in range(1000)]
    assert 0.93 <= sum(low <= 10 <= high for low, high in intervals) / 1000 < 0.97


def test_the_interval_of_very_many_samples():
    assert stats.median_interval(range(100_000)) == (49_689, 50_310)


def test_doubtful_samples_are_called_so():
    assert stats.doubts([1.0, 1.01] * 10) == []
    assert "spread" in stats.doubts([1, 2, 3] * 2)[0]
    assert any("drifted by +20%" in doubt for doubt in stats.doubts([1.0] * 10 + [1.2] * 10))
    assert "1 of 40 steps stall, by 4.00 s" in stats.doubts([1.0] * 39 + [5.0])[-1]


def test_a_shared_or_throttled_card_is_called_so(monkeypatch):
    answers = {
        "nvmlDeviceGetHandleByUUID": "card",
        "nvmlDeviceGetCurrentClocksThrottleReasons": 0x25,
        "nvmlDeviceGetComputeRunningProcesses": [SimpleNamespace(pid=-1), SimpleNamespace(pid=-2)],
        "nvmlDeviceGetClockInfo": 1200,
        "nvmlDeviceGetMaxClockInfo": 1980,
        "nvmlDeviceGetTemperature": 90,
    }
    monkeypatch.setattr(gpu, "driver", lambda: "580")
    for name, answer in answers.items():
        monkeypatch.setattr(gpu.pynvml, name, lambda *_, answer=answer: answer)
    worker = SimpleNamespace(members=list, cpu_seconds=float)
    with conditions.Watch([worker], {"uuid": "GPU-0"}) as watch:
        pass
    assert conditions.doubts(watch.conditions)[-3:] == [
        "1 other process(es) were on the GPU",
        "the GPU was throttled (heat) for 100% of the timing",
        "the GPU's power cap held its clock to 1200 of 1980 MHz",
    ]


def test_mfu_needs_a_known_card():
    def mfu(name):
        return record.Result("x", seconds=[0.5], flops=156e12, precision="bf16", device={"name": name}).mfu

    assert (mfu("NVIDIA A100-SXM4-80GB"), mfu("NVIDIA A100-SXM4-80GB MIG 1g.10gb")) == (1, "unknown")


def test_a_speed_up_compares_throughput():
    results = [
        record.Result(f"a/b/{v}", variant=v, seconds=[s], items=n) for v, s, n in [("x", 1, 1), ("y", 2, 6)]
    ]
    assert run_table.speed_ups(results) == {"a/b/x": 1, "a/b/y": 3}


@pytest.mark.parametrize(
    ("seconds", "advice"), [([1.0] * 6, "switch to y"), ([1.5] * 6, "keep x"), ([1.0] * 5 + [2.0], "none;")]
)
def test_a_recommendation_needs_a_clear_gain(seconds, advice):
    samples = {"x": [2.0] * 6, "y": seconds}
    results = [
        record.Result(f"a/{v}", variant=v, seconds=s, items=1, switch_above=1.5) for v, s in samples.items()
    ]
    assert run_table.recommendations(results)[0].startswith(f"a: {advice}")


def test_figures_keep_three_digits():
    found = [
        units.duration(0.06749),
        units.duration(0.0009996),
        units.rate(485_400, "tok"),
        units.size(2**30),
    ]
    assert found == ["67.5 ms", "1,000 µs", "485k tok/s", "1.00 GiB"]


def test_outputs_tell_large_tensors_apart_and_see_any_nan():
    x = torch.randn(1000, 300)
    assert outputs.plain(x) == outputs.plain(x.clone()) != outputs.plain(-x)
    assert outputs.plain(x) != outputs.plain(x.flip(0))
    x[5, 7] = torch.nan
    with pytest.raises(outputs.NonFinite):
        outputs.plain({"logits": [x]})


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    files.write_json(tmp_path / "a.json", [1])
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(stepbench.BadInput, match="No space"):
        files.write_json(tmp_path / "a.json", [2])
    assert [json.loads(path.read_text()) for path in tmp_path.iterdir()] == [[1]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": 1, "comm', "not valid JSON"),
        ("[]", "not a stepbench result"),
        (json.dumps(record.document("run", {}, []) | {"format": 99}), "from a later stepbench"),
        (json.dumps(record.document("gate", {}, [])), "written by `stepbench gate`"),
    ],
)
def test_a_wrong_record_is_refused(tmp_path, text, cause):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(stepbench.BadInput, match=cause):
        record.load(tmp_path / "a.json", "run")


def test_a_script_that_never_stepped_is_not_given_our_torch():
    failed = record.Result("script", script=["python", "train.py"], status="error")
    assert "torch" not in run_table.provenance([failed], {"packages": {"torch": "2.11.0"}})
