import pytest

from stepbench.core.diagnosis import Diagnosis, Samples
from stepbench.measure.bound import Split
from stepbench.measure.profiling import Profile


@pytest.mark.parametrize(
    ("waiting", "busy", "bound", "gain"),
    [
        (0.6, 0.95, "device", 20),  # the wait is hidden behind the card's work
        (0.6, 0.4, "input", 2.5),
        (0.1, 0.4, "host", 2),
    ],
)
def test_a_gpu_step_is_bound_by_what_leaves_the_card_idle(waiting, busy, bound, gain):
    split = Split.of(1.0, waiting, busy, on_gpu=True)
    assert split.step == pytest.approx(1)
    assert split.bound(on_gpu=True) == bound
    assert split.most_gain(bound) == pytest.approx(gain)


def test_a_cpu_cannot_compute_while_it_waits():
    split = Split.of(1.0, waiting=0.6, busy=0.95, on_gpu=False)
    assert (split.bound(on_gpu=False), split.device) == ("input", pytest.approx(0.4))


@pytest.mark.parametrize(
    ("stage", "bound", "step"), [("waiting for data", "input", 2), ("forward", "device", 1)]
)
def test_a_loaders_bursts_count_toward_the_bound_and_an_evaluation_does_not(stage, bound, step):
    profile = Profile(
        "toy",
        device={"type": "cuda"},
        seconds=[1] * 9 + [11],
        stage_seconds={stage: [0] * 9 + [10]},
        gpu_busy_seconds=0.95,
        diagnosis=Diagnosis(Samples(1, 0, [], {})),
    )
    assert (profile.bound, profile.split.step) == (bound, pytest.approx(step))
