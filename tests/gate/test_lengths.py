"""Whole comparisons on simulated steps: how long pairs get, and whether the ratio is then the true one."""

import math
import random

import pytest

from stepbench.compare import lengths, turns
from stepbench.compare.comparison import Comparison, Observed, Pair
from stepbench.core.record import Result

FIRST = lengths.Look.of(lengths.LOOK_SECONDS)
SHORT = 36


def observed(step, steps, first=4, **more):
    return Observed(
        [step(number) for number in range(first, first + steps)], stretches=[(first, steps)], **more
    )


def empty(device="cpu"):
    return Comparison(*(Result("a", device={"type": device}) for _ in range(2)))


def compared(head, pairs=5, base=lambda n: 0.02):
    comparison = empty()
    for _ in range(pairs):
        look = lengths.next_look(comparison, FIRST)
        steps = look.steps if look else SHORT
        comparison.pairs.append(Pair(observed(base, steps), observed(head, steps), 2, long=bool(look)))
        lengths.review(comparison, 0.03)
    return comparison


@pytest.mark.parametrize(("period", "phase"), [(25, 3), (100, 0), (200, 0), (200, 10), (200, 150)])
def test_a_periodic_cost_gets_its_true_share_and_its_name(period, phase):
    comparison = compared(lambda n: 0.02 + 0.002 * period * (n % period == phase))
    assert comparison.ratio() == pytest.approx(1.1)
    assert (comparison.head.period.steps, comparison.base.period) == (period, None)
    assert comparison.head.mean / comparison.base.mean == pytest.approx(1.1)


@pytest.mark.parametrize("logging", [0.01, 0.06])
def test_a_short_period_on_both_sides_does_not_hide_a_rare_cost(logging):
    def base(n):
        return 0.02 + logging * (n % 10 == 0)

    comparison = compared(lambda n: base(n) + 0.42 * (n % 200 == 0), base=base)
    assert comparison.ratio() == pytest.approx(1 + 0.0021 / (0.02 + logging / 10))
    assert comparison.head.period.steps == 200


@pytest.mark.parametrize(("before", "after"), [(60, 100), (70, 100), (100, 150)])
def test_the_same_cost_at_another_period_is_no_change(before, after):
    def every(period):
        return lambda n: 0.02 + 0.004 * period * (n % period == 0)

    assert compared(every(after), base=every(before)).ratio() == pytest.approx(1)


def in_turns(step, turn, refilling):
    """Every other turn follows the other side's, and starts with a slow step."""
    found = Observed()
    for number in range(440 // turn):
        first, after_another = 4 + number * turn, number % 2 == 0
        seconds = [step(n) for n in range(first, first + turn)]
        seconds[0] += refilling * after_another
        found.add({"first_step": first, "seconds": seconds, "queued": [], "waited": 0}, after_another)
    return found


@pytest.mark.parametrize(("typical", "turn"), [(0.0003, 33), (0.0013, 7), (0.003, 4)])
def test_cold_caches_after_the_other_sides_turn_are_no_period_and_no_stall(typical, turn):
    comparison = empty()
    sides = (in_turns(lambda n: typical, turn, 0.001) for _ in range(2))
    comparison.pairs.append(Pair(*sides, 2 * turn, long=True))
    lengths.review(comparison, 0.03)
    assert (comparison.period, comparison.only_long) == (None, "")


@pytest.mark.parametrize(
    ("turn", "period", "extra"), [(7, 10, 0.002), (7, 28, 0.002), (7, 7, 0.02), (7, 14, 0.02), (1, 2, 0.02)]
)
def test_a_period_that_falls_on_cold_steps_keeps_its_name(turn, period, extra):
    found = in_turns(lambda n: 0.0013 + extra * (n % period == 4 % period), turn, 0.0005).period()
    assert found.steps == period
    assert found.extra_seconds == pytest.approx(extra, abs=0.0006)


def test_a_stall_late_in_the_first_look_is_met_twice_in_the_next():
    def evaluating(n):
        return 0.02 + 3.7 * (n % 250 == 1)

    comparison = empty("cuda")
    comparison.pairs.append(Pair(*(observed(evaluating, 186, first=66) for _ in range(2)), 0, long=True))
    lengths.review(comparison, 0.03)
    look = lengths.next_look(comparison, FIRST)
    assert 500 <= look.steps <= 4 * FIRST.steps
    assert sum(map(evaluating, range(2, 502))) <= look.seconds <= 4 * FIRST.seconds


def test_stalls_with_no_period_keep_pairs_long():
    rng = random.Random(1)
    comparison = compared(lambda n: 0.02 + 0.2 * (rng.random() < 0.01), pairs=8)
    assert all(pair.long for pair in comparison.pairs)
    assert comparison.ratio() == pytest.approx(1.1, abs=0.03)


def test_a_few_stalls_do_not_delay_the_verdict_on_a_far_slower_step():
    rng = random.Random(1)
    comparison = compared(lambda n: 0.1 + 0.3 * (rng.random() < 0.01))
    assert [pair.long for pair in comparison.pairs] == [True] + [False] * 4


def test_a_hiccup_of_the_machine_costs_two_more_long_pairs():
    hiccups = iter([0.3])
    comparison = compared(lambda n: 0.02 + next(hiccups, 0))
    assert [pair.long for pair in comparison.pairs] == [True, True, True, False, False]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("steady", "overruled"), [(0.035, True), (0.02, False)])
def test_an_uninterrupted_look_overrules_short_turns(device, steady, overruled):
    def waiting(seconds, steps):
        return observed(lambda n: seconds, steps, waited=(seconds - 0.02) * steps)

    comparison = empty(device)
    comparison.look = Pair(waiting(0.02, 220), waiting(steady, 140), 0, long=True)
    comparison.pairs.append(Pair(waiting(0.02, SHORT), waiting(0.02, SHORT), 2))
    lengths.review(comparison, 0.03)
    assert comparison.log_ratios() == pytest.approx([math.log(steady / 0.02)])
    assert lengths.next_look(comparison, FIRST) == (FIRST if overruled else None)


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({"throttling": {}}, turns.ON_A_GPU),
        ({"throttling": {"power cap": 0.9}}, turns.AT_THE_POWER_LIMIT),
        ({}, turns.AT_THE_POWER_LIMIT),
    ],
)
def test_turns_are_long_on_a_card_that_may_be_at_its_power_limit(conditions, expected):
    assert turns.turn_for([Result("a", device={"type": "cuda"}, conditions=conditions)]) == expected
