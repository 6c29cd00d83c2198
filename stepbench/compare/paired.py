"""The one paired comparison of two sides: pairs of fresh workers that take their steps in turn."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields

from stepbench.compare import lengths, turns
from stepbench.compare.comparison import Comparison, Observed, Pair
from stepbench.compare.lengths import Look
from stepbench.compare.rounds import Participant, Round, steadied
from stepbench.core.record import Result
from stepbench.measure import conditions
from stepbench.measure.live import Failed, ask_all
from stepbench.measure.samples import Samples
from stepbench.measure.single import note_failure
from stepbench.measure.timing import Schedule
from stepbench.process.launcher import Launcher

Match = tuple[Comparison, Participant, Participant]
"""A comparison, and the participants for its base and its head."""


@contextmanager
def _watching_conditions(sides: Sequence[Participant]) -> Iterator[None]:
    with conditions.Watch([side.worker.group for side in sides], sides[0].result.device) as watch:
        yield
    for side in sides:
        side.result.conditions = watch.conditions


def _adopt_times(side: Participant, timed: Observed) -> None:
    for each in fields(Samples):
        setattr(side.observed, each.name, getattr(timed, each.name))


def _wanted(matches: Sequence[Match]) -> list[turns.Sides]:
    return [(base, head) for _, base, head in matches]


def _sides_of(matches: Sequence[Match]) -> list[Participant]:
    return list(dict.fromkeys(side for _, *both in matches for side in both))


def _in_starting_order(match: Match, number: int) -> tuple[Participant, Participant]:
    """Base goes first in every other pair."""
    _, base, head = match
    return (head, base) if number % 2 else (base, head)


def _turn_for(matches: Sequence[Match]) -> turns.Turn:
    """By the comparisons' earlier pairs, where they have any."""
    known: list[Result] = []
    for comparison, base, head in matches:
        known += [comparison.base, comparison.head] if comparison.pairs else [base.result, head.result]
    return turns.turn_for(known)


def _take_a_first_look(round_: Round, matches: Sequence[Match], look: Look) -> None:
    """A side that several comparisons share takes one stretch for all of them."""
    with _watching_conditions(round_.sides):
        timed = turns.one_stretch_each(round_.in_order(_sides_of(matches)), look, shared=True)
    for comparison, base, head in matches:
        comparison.look = Pair(timed[base], timed[head], block=0, long=True)
    round_.preparing_seconds = 0  # the turns that follow are there to be checked against the look


def _recall_paces(match: Match) -> None:
    """Workers that warm up together slow each other, so earlier pairs know their pace better."""
    comparison, *sides = match
    for role, side in zip(lengths.ROLES, sides, strict=True):
        side.pace = comparison.step_seconds(role) or side.pace


@dataclass(frozen=True)
class Comparer:
    """Adds pairs to comparisons. The caller decides when there are enough."""

    schedule: Schedule
    threshold: float
    """The smallest difference that matters."""
    launcher: Launcher
    look_seconds: float = lengths.LOOK_SECONDS
    """How long each side runs in the first pair, to show its rare costs."""
    looks_at_every_step: bool = True
    """If not, only steps with loaders get a look."""
    preloads: bool = False
    should_time: Callable[[Participant, Participant], bool] = lambda base, head: True
    """Asked once a pair is warm. If not, it ends with no times."""

    @property
    def _precision(self) -> float:
        return self.threshold / 8

    def _next_look(self, comparison: Comparison, sides: Sequence[Participant]) -> Look | None:
        if comparison.pairs or self.looks_at_every_step or any(side.has_helpers for side in sides):
            return lengths.next_look(comparison, Look.of(self.look_seconds))
        return None

    def _time(self, round_: Round, match: Match) -> Pair:
        comparison, base, head = match
        sides = round_.in_order({base, head})
        look = self._next_look(comparison, sides)
        if look and not (base.pauses_freely and head.pauses_freely):
            if comparison.pairs:
                with _watching_conditions(round_.sides):
                    timed = turns.one_stretch_each(sides, look, shared=True)
                for side in sides:
                    _adopt_times(side, timed[side])
                return Pair(base.observed, head.observed, block=0, long=True)
            _take_a_first_look(round_, [match], look)
            look = None
        turn = _turn_for([match])
        with _watching_conditions(round_.sides):
            block = turns.alternate(round_, [(base, head)], self._precision, turn, look)
        return Pair(base.observed, head.observed, block, long=look is not None)

    def _together(self, match: Match, order: Sequence[Participant]) -> Pair | None:
        comparison, base, head = match
        with Round(order, self.schedule, self.launcher) as round_:
            round_.prepare()
            if base.result.value is not None or head.result.value is not None:
                return None
            if not self.should_time(base, head):
                return None
            imports = None
            if self.preloads and not comparison.pairs and not base.side.script:
                imports = ask_all(order, "imports")
                round_.look_for_leaks_from_here()
            _recall_paces(match)
            pair = self._time(round_, match)
            if imports:
                self.launcher.preload([steadied(side.side) for side in order], imports)
            round_.finish()
        return pair

    def _apart(self, match: Match, order: Sequence[Participant]) -> Pair:
        comparison, base, head = match
        look = self._next_look(comparison, [])
        for side in order:
            with Round([side], self.schedule, self.launcher) as round_:
                round_.prepare()
                with _watching_conditions([side]):
                    length = look or Look.of(turns.FEWEST_SECONDS)
                    _adopt_times(side, turns.one_stretch_each([side], length, shared=False)[side])
                round_.finish()
        return Pair(base.observed, head.observed, block=0, long=look is not None)

    def _record(self, match: Match, pair: Pair | None, seconds: float) -> None:
        comparison, base, head = match
        if not comparison.pairs:
            comparison.base = dataclasses.replace(base.result)
            comparison.head = dataclasses.replace(head.result)
        for role, side in zip(lengths.ROLES, (base, head), strict=True):
            if side.operator_seconds is not None:
                comparison.operator_seconds[role] = side.operator_seconds
            if side.diagnosis:
                comparison.diagnoses[role] = side.diagnosis
            if side.diagnosis_error:
                comparison.diagnosis_error = f"on {role}, {side.diagnosis_error}"
        if pair:
            pair.wall_seconds = seconds
            comparison.pairs.append(pair)
            lengths.review(comparison, self.threshold)

    def _can_retry(self, comparison: Comparison, failed: Failed) -> bool:
        """Whether the way of measuring may have been the cause, and there is another."""
        if failed.error.kind == "memory" and comparison.alternation == "steps":
            comparison.alternation = "processes"
            comparison.pairs, comparison.look, comparison.only_long = [], None, ""
            return True
        return self.launcher.stop_preloading(steadied(failed.side.side))

    def add_pair(self, comparison: Comparison, base: Participant, head: Participant) -> None:
        """A failure ends up in the status of the side that failed, and `measurable` turns false."""
        start = time.monotonic()
        match = comparison, base, head
        order = _in_starting_order(match, len(comparison.pairs))
        measure = self._together if comparison.alternation == "steps" else self._apart
        try:
            pair = measure(match, order)
        except Failed as failed:
            if not self._can_retry(comparison, failed):
                note_failure(comparison.base if failed.side is base else comparison.head, failed.error)
                return
            for side in order:
                side.observed = Observed()
            self.add_pair(comparison, base, head)
            return
        self._record(match, pair, time.monotonic() - start)

    def add_later_pairs(
        self, comparison: Comparison, pairs: Sequence[turns.Sides], at_once: int | None = None
    ) -> None:
        """Their workers set up together, and `at_once` pairs then take steps. Each is timed by itself.

        If anything fails none is added, and nothing is held against a side: give these to `add_pair`.
        """
        start = time.monotonic()
        matches = [(comparison, base, head) for base, head in pairs]
        numbered = enumerate(matches, len(comparison.pairs))
        order = [side for number, match in numbered for side in _in_starting_order(match, number)]
        at_once = at_once or len(matches)
        timed = []
        try:
            with Round(order[: 2 * at_once], self.schedule, self.launcher) as round_:
                round_.prepare(waiting=order[2 * at_once :])
                for first in range(0, len(matches), at_once):
                    sides = order[2 * first : 2 * (first + at_once)]
                    if first:
                        round_.go_on_with(sides)
                    if round_.sides != sides:
                        return
                    for match in matches[first : first + at_once]:
                        _recall_paces(match)
                        timed.append(self._time(round_, match))
                    round_.finish()
        except Failed:
            return
        for match, pair in zip(matches, timed, strict=True):
            self._record(match, pair, (time.monotonic() - start) / len(matches))

    def add_pairs(self, matches: Sequence[Match]) -> None:
        """One round for several comparisons, which may share participants.

        Some may be left without a new pair: those that need long turns, and those that went wrong, which
        may be the others' fault. Nothing is held against a side here, so give these to `add_pair`.
        """
        start = time.monotonic()
        try:
            with Round(_sides_of(matches), self.schedule, self.launcher) as round_:
                round_.prepare()
                matches = [match for match in matches if set(match[1:]) <= set(round_.sides)]
                for match in matches:
                    _recall_paces(match)
                matches = [match for match in matches if self._suits(match, matches)]
                for side in set(round_.sides) - set(_sides_of(matches)):
                    round_.drop(side)
                if not matches:
                    return
                turn = _turn_for(matches)  # a look at some sides says nothing of the others' power
                looking = [match for match in matches if self._next_look(match[0], match[1:])]
                if looking:
                    _take_a_first_look(round_, looking, Look.of(self.look_seconds))
                with _watching_conditions(round_.sides):
                    block = turns.alternate(round_, _wanted(matches), self._precision, turn)
                round_.finish()
        except Failed:
            return
        for match in matches:
            _, base, head = match
            pair = Pair(base.observed, head.observed, block)
            self._record(match, pair, (time.monotonic() - start) / len(matches))

    def _suits(self, match: Match, matches: Sequence[Match]) -> bool:
        comparison = match[0]
        turn = _turn_for(matches)
        # The slowest side limits the steps in a turn, which may be too few to time far quicker ones.
        are_too_few = turn.steps(_wanted([match])) > 2 * turn.steps(_wanted(matches))
        return not (are_too_few or comparison.only_long)
