"""Times sides for their own figures: one in a single stretch, or several variants in turns."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from stepbench.measure import conditions
from stepbench.measure.live import MOST_STEPS, SETTLING_SECONDS, LiveSide
from stepbench.measure.samples import Samples

_SECONDS = {"smoke": 0.3, "small": 1.0, "full": 3.0}
# A loader's bursts and the ends of its epochs take longer to even out.
_SECONDS_WITH_HELPERS = {"smoke": 1.0, "small": 4.5, "full": 4.5}
# A script logs, evaluates and saves now and then.
_STEPS_OF_A_SCRIPT = 220
_SECONDS_OF_A_SCRIPT = (4.5, 10.0)
_FEWEST_STEPS = 6  # that give a 95% interval
_FEWEST_TURNS, _MOST_TURNS = 4, 20
_SHORTEST_TURN_SECONDS = 0.05
_STALLS_MATTER = 0.03
_LONGER = 4
_STILL_SLOW = 1.5


@dataclass(frozen=True)
class Schedule:
    """How long a worker runs, as far as the user said."""

    steps: int | None = None
    """Exactly this many timed steps. By default as many as fill a time that suits the size."""
    warmup: int | None = None
    timeout: float = 900
    frugal: bool = False
    """Take hardly any steps but those, for a benchmark whose data lasts no longer."""


def seconds_for(live: LiveSide) -> float:
    if live.side.script and live.side.size != "smoke":
        shortest, longest = _SECONDS_OF_A_SCRIPT
        return min(max(_STEPS_OF_A_SCRIPT * live.pace, shortest), longest)
    return (_SECONDS_WITH_HELPERS if live.has_helpers else _SECONDS)[live.side.size or "small"]


def _turn_count(sides: Sequence[LiveSide], steps: int | None) -> int:
    """Many short turns cancel drift best, but each lead-in costs time."""
    if len(sides) == 1:
        return 1
    turns = _FEWEST_TURNS
    if all(live.pauses_freely for live in sides):
        turn_seconds = max(_SHORTEST_TURN_SECONDS, *(live.pace for live in sides))
        turns = min(max(2 * round(seconds_for(sides[0]) / turn_seconds / 2), _FEWEST_STEPS), _MOST_TURNS)
    return min(turns, steps or turns)


def _length_of_a_turn(live: LiveSide, turns: int, scale: float) -> dict[str, float]:
    seconds = scale * seconds_for(live) / turns
    share = _FEWEST_STEPS / turns
    # Rounded up, all turns together give an interval. A step that outlasts a turn is too dear for that.
    fewest = math.ceil(share) if live.pace < seconds else max(math.floor(share), 1)
    return {"at_least": fewest, "at_most": math.ceil(MOST_STEPS / turns), "seconds": seconds}


def _take_turns(
    sides: Sequence[LiveSide], schedule: Schedule, scale: float
) -> tuple[list[Samples], list[list[float]]]:
    """Each side's samples, and its mean in each turn. The order goes there and back, which cancels drift."""
    steps = schedule.steps
    turns = _turn_count(sides, steps)
    samples = {live: Samples() for live in sides}
    means: dict[LiveSide, list[float]] = {live: [] for live in sides}
    latest = None
    for number in range(turns):
        for live in reversed(sides) if number % 2 else sides:
            length: dict[str, float]
            if steps:
                length = {"at_least": len(range(number, steps, turns))}
            else:
                length = _length_of_a_turn(live, turns, scale)
            lead_in = live.steps_in(SETTLING_SECONDS) if live.uses_card and not schedule.frugal else 0
            drain = live.has_helpers and not schedule.frugal
            turn = live.take_turn(lead_in, drain=drain, shared=len(sides) > 1, **length)
            samples[live].add(turn, after_another=live is not latest)
            latest = live
            means[live].append(statistics.fmean(turn["seconds"]))
    return list(samples.values()), list(means.values())


def _is_too_short(samples: Samples) -> bool:
    """Stalls that cost much, and have not yet shown how often they come."""
    return samples.rare_share(samples.period()) > _STALLS_MATTER


def _was_still_warming_up(samples: Samples) -> bool:
    """Slow steps that are all alike look settled, until quicker ones follow."""
    seconds = samples.own_seconds()
    half = len(seconds) // 2
    if half < _FEWEST_STEPS:
        return False
    return min(seconds[:_FEWEST_STEPS]) > _STILL_SLOW * statistics.median(seconds[half:])


def time_sides(sides: Sequence[LiveSide], schedule: Schedule) -> None:
    """Fills in the times of each side's result. The sides are warm, and paused."""
    with conditions.Watch([live.worker.group for live in sides], sides[0].result.device) as watch:
        samples, means = _take_turns(sides, schedule, scale=1)
        if sides[0].side.script and schedule.warmup is None and _was_still_warming_up(samples[0]):
            samples, means = _take_turns(sides, schedule, scale=1)
        if not schedule.steps and any(map(_is_too_short, samples)):
            samples, means = _take_turns(sides, schedule, scale=_LONGER)
    for live, timed, turn_means in zip(sides, samples, means, strict=True):
        result = live.result
        result.conditions = watch.conditions
        result.consecutive_steps = timed.consecutive_steps
        result.period = timed.period()
        result.seconds = timed.seconds
        if result.period and not schedule.steps:
            result.seconds = timed.counted(timed.seconds, result.period.steps)
        if len(sides) > 1:
            result.turns = [turn_means]
