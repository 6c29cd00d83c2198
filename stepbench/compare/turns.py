"""How the sides of a round take their timed steps: in short turns, or in one stretch each."""

import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from stepbench.compare import sequential
from stepbench.compare.comparison import Observed, Pair
from stepbench.compare.lengths import Look
from stepbench.compare.rounds import Participant, Round
from stepbench.core.record import Result
from stepbench.host.cpu import cores
from stepbench.measure import conditions
from stepbench.measure.live import MOST_STEPS, SETTLING_SECONDS

FEWEST_SECONDS, _MOST_SECONDS = 1.5, 6.0  # for each two sides
_MOST_TURN_STEPS = 200
_BLOCKS_FOR_AN_ERROR = 3
_FEWEST_STRETCH_STEPS = 4
_BACKGROUND = 0.025  # above the rounding of the kernel's CPU times
_MOST_LENGTHENING = 4  # of a slow side's turn, for the sake of quicker sides

Sides = tuple[Participant, Participant]
"""A base, and the head whose ratio to it is wanted."""


def _steps_lasting(seconds: float, wanted: Sequence[Sides]) -> int:
    """As many as the slowest side takes, or more, so that the quickest comparison's last half as long."""
    counts = [min(side.steps_in(seconds) for side in sides) for sides in wanted]
    enough = min(math.ceil(max(counts) / 2), _MOST_LENGTHENING * min(counts))
    return max(min(counts), enough)


@dataclass(frozen=True)
class Turn:
    seconds: float
    lead_in_seconds: float = 0
    fewest_steps: int = 1

    def steps(self, wanted: Sequence[Sides]) -> int:
        """The same for all, so that all see the same batches."""
        return min(max(_steps_lasting(self.seconds, wanted), self.fewest_steps), _MOST_TURN_STEPS)


ON_A_CPU = Turn(0.01)  # long enough that waking a worker is no part of it
ON_A_GPU = Turn(0.1, lead_in_seconds=0.02, fewest_steps=2)
# A card at its power limit spends what it saved in a pause on a higher clock, for some tenths of a second.
AT_THE_POWER_LIMIT = Turn(0.5, lead_in_seconds=SETTLING_SECONDS, fewest_steps=2)


def turn_for(results: Sequence[Result]) -> Turn:
    """By what has been seen of these sides. A card counts as at its limit until it is seen not to be."""
    if results[0].device.get("type") != "cuda":
        return ON_A_CPU
    if any(conditions.may_be_at_power_limit(result.conditions) for result in results):
        return AT_THE_POWER_LIMIT
    return ON_A_GPU


def _quietest_core() -> int:
    load = psutil.cpu_percent(0.05, percpu=True)
    return min(reversed(cores()), key=lambda core: load[core] if core < len(load) else 100)


def _block_order(sides: Sequence[Participant]) -> list[Participant]:
    """There and back, which cancels drift. Among many, nobody always follows the same side."""
    order = random.sample(sides, len(sides)) if len(sides) > 2 else sides
    return [*order, *reversed(order)]


class _Queueing:
    """Decides whether the time that steps queued for a core was all the fault of other programs.

    A step with threads or processes of its own may be queueing behind those.
    """

    def __init__(self, sides: Sequence[Participant]) -> None:
        self._before = {side: side.worker.group.background_seconds() for side in sides}

    def drop_unless_others_fault(self, timed: dict[Participant, Observed]) -> None:
        for side, before in self._before.items():
            background = side.worker.group.background_seconds() - before
            if background > 2 * _BACKGROUND * sum(timed[side].seconds):
                for observed in timed.values():
                    observed.queued = []


def alternate(
    round_: Round,
    wanted: Sequence[Sides],
    precision: float,
    kind: Turn,
    look: Look | None = None,
) -> int:
    """Run blocks of short turns until the `wanted` ratios are known to `precision`, within limits.

    With a `look`, for at least that long. Returns how many steps each side takes in a block.
    """
    sides = round_.in_order({side for both in wanted for side in both})
    turn = kind.steps(wanted)
    lead_in = _steps_lasting(kind.lead_in_seconds, wanted)
    core = _quietest_core()
    fewest_blocks = 1 if sides[0].on_gpu else _BLOCKS_FOR_AN_ERROR
    fewest_seconds = FEWEST_SECONDS * len(sides) / 2
    # No number of steps averages out a process's own speed. Where fresh ones are cheap, they
    # narrow the interval sooner than a longer pair does.
    preparing_a_side = round_.preparing_seconds / len(round_.sides)
    most_seconds = min(preparing_a_side, _MOST_SECONDS) * len(sides) / 2

    def is_precise(base: Participant, head: Participant) -> bool:
        ratios = Pair(base.observed, head.observed, 2 * turn).block_log_ratios()
        return len(ratios) >= _BLOCKS_FOR_AN_ERROR and sequential.standard_error(ratios) <= precision

    def has_looked() -> bool:
        if look is None:
            return True
        # Of a script that ends early, there is no more to see than it has.
        if len(sides[0].observed.seconds) >= min(look.steps, *(side.worker.last_step for side in sides)):
            return True
        return any(sum(side.observed.own_seconds()) >= look.seconds for side in sides)

    queueing = _Queueing(sides)
    start = time.monotonic()
    blocks, latest = 0, None
    while True:
        for side in _block_order(sides):
            timed = side.take_turn(lead_in, at_least=turn, core=core, shared=True)
            side.observed.add(timed, after_another=side is not latest)
            latest = side
        blocks += 1
        elapsed = time.monotonic() - start
        if blocks < fewest_blocks:
            continue
        if 2 * turn * blocks >= MOST_STEPS:
            break
        if elapsed < fewest_seconds or not has_looked():
            continue
        if elapsed + elapsed / blocks / 2 >= most_seconds or all(is_precise(*pair) for pair in wanted):
            break
    queueing.drop_unless_others_fault({side: side.observed for side in sides})
    return 2 * turn


def one_stretch_each(sides: Sequence[Participant], look: Look, shared: bool) -> dict[Participant, Observed]:
    """Uninterrupted, after a lead-in that uses up what loaders prepared while their side stood still."""
    queueing = _Queueing(sides)
    timed = {side: Observed() for side in sides}
    for side in sides:
        exact = math.isinf(look.seconds)
        # Quick steps are cheap to see more of.
        steps = look.steps if exact else max(look.steps, side.steps_in(FEWEST_SECONDS / 2))
        turn = side.take_turn(
            side.steps_in(SETTLING_SECONDS),
            at_least=steps if exact else _FEWEST_STRETCH_STEPS,
            at_most=steps,
            seconds=0 if exact else look.seconds,
            drain=side.has_helpers,
            shared=shared,
        )
        timed[side].add(turn)
    queueing.drop_unless_others_fault(timed)
    return timed
