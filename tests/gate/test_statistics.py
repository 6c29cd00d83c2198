"""The stated coverage, on simulated machines, looking after every pair as the gate does."""

import math

import numpy as np
import pytest

from stepbench.compare import sequential
from stepbench.compare.comparison import Observed, Pair
from stepbench.compare.speed_up import speed_up
from stepbench.core.record import Result
from stepbench.gate.checks.speed import decide

STEPS, RUNS, MOST_PAIRS = 48, 400, 25
MACHINES = {
    "quiet": {},
    "drift": {"drift": 0.01},
    "bursts": {"bursts": 0.05},
    "offsets": {"offset": 0.01},
    "heavy-tailed offsets": {"offset": 0.01, "freedom": 3},
    "all at once": {"drift": 0.01, "bursts": 0.05, "offset": 0.005},
}


def simulated_pair(rng, ratio, drift=0.0, bursts=0.0, offset=0.0, freedom=1000, explained=False):
    """A burst is `explained` where the kernel says that another program held the core."""
    is_head = np.resize([False, True, True, False], STEPS) ^ (rng.random() < 0.5)
    walk = np.cumsum(rng.normal(drift / 4, drift, STEPS))
    burst = np.convolve(rng.random(STEPS) < bursts, np.ones(3), "same") * rng.exponential(0.5, STEPS)
    offsets = offset * rng.standard_t(freedom, 2)
    own = np.exp(rng.normal(0, 0.01, STEPS) + walk + offsets[is_head.astype(int)]) * np.where(
        is_head, ratio, 1
    )
    seconds, queued = own * (1 + burst), own * burst * explained
    base, head = (Observed(seconds[side].tolist(), queued[side].tolist()) for side in (~is_head, is_head))
    return Pair(base, head, block=2)


def looks(rng, ratio, alpha, machine):
    log_ratios = []
    for _ in range(MOST_PAIRS):
        log_ratios.append(simulated_pair(rng, ratio, **machine).log_ratio())
        if interval := sequential.ratio_interval(log_ratios, alpha):
            yield interval


def verdict(rng, ratio, machine, alpha=0.05):
    decisions = (decide(interval, 0.03) for interval in looks(rng, ratio, alpha, machine))
    return next((decision for decision in decisions if decision != "inconclusive"), "inconclusive")


@pytest.mark.parametrize("machine", MACHINES)
def test_the_interval_holds_at_every_look(machine):
    rng = np.random.default_rng(0)
    held = [
        all(low <= 1.03 <= high for low, high in looks(rng, 1.03, 0.05, MACHINES[machine]))
        for _ in range(RUNS)
    ]
    assert np.mean(held) >= 0.95


def test_ten_benchmarks_at_the_threshold_together_keep_the_error_rate():
    rng = np.random.default_rng(1)
    gates = [{verdict(rng, 1.03, MACHINES["offsets"], 0.05 / 10) for _ in range(10)} for _ in range(100)]
    assert np.mean([found != {"inconclusive"} for found in gates]) <= 0.05


@pytest.mark.parametrize(("ratio", "expected"), [(1.0, "pass"), (1.05, "regression")])
def test_a_noisy_machine_is_still_decided(ratio, expected):
    rng = np.random.default_rng(2)
    machine = MACHINES["all at once"] | {"explained": True}
    assert np.mean([verdict(rng, ratio, machine) == expected for _ in range(200)]) >= 0.95


@pytest.mark.parametrize(("ratio", "wrong"), [(1.0, "regression"), (1.05, "pass")])
def test_bursts_that_may_be_the_steps_own_delay_a_verdict_and_do_not_falsify_it(ratio, wrong):
    rng = np.random.default_rng(3)
    assert wrong not in {verdict(rng, ratio, MACHINES["all at once"]) for _ in range(200)}


def test_the_critical_value_is_where_the_bayes_factor_reaches_one_over_alpha():
    n, spread = 7, 1 + 7 * 9
    t = sequential.critical_t(n, 0.01)
    factor = ((1 + t**2 / (n - 1)) / (1 + t**2 / (n - 1) / spread)) ** (n / 2) / math.sqrt(spread)
    assert factor == pytest.approx(100)
    assert sequential.ratio_interval([0.0, 0.1, 0.2], 0.05) is None


def variant(turns):
    return Result("a/b", seconds=turns[0], turns=turns)


@pytest.mark.parametrize("machine", MACHINES)
def test_a_variants_interval_over_four_pairs_is_neither_too_narrow_nor_too_wide(machine):
    rng = np.random.default_rng(0)
    held = 0
    for _ in range(RUNS):
        pairs = [simulated_pair(rng, 0.5, **MACHINES[machine]) for _ in range(4)]
        first = variant([pair.base.seconds for pair in pairs])
        other = variant([pair.head.seconds for pair in pairs])
        low, high = speed_up(first, other).interval
        held += low <= 2 <= high
    assert 0.92 < held / RUNS < 0.98
