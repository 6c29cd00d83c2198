"""From the evidence so far: the best combination, and what to measure next.

The search starts over after every pair and keeps no state of its own, so resuming needs the evidence alone.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from stepbench.compare.sequential import FEWEST_PAIRS
from stepbench.tune.recipe.evidence import Evidence, Gain, Question
from stepbench.tune.recipe.switches import PLAIN, Combination, DeclaredSwitch, SwitchSet

_HOPELESS = 0.8  # a switch this slow alone is not tried in combination
CLOSE = 0.9  # one pair does not rule out a gain above this
_LESS_MEMORY = 0.95
_SAME_MEMORY = 1.02


class _Unmeasured(Exception):
    """The search cannot go on before a comparison has had its first pair."""


@dataclass
class Search:
    switches: SwitchSet
    evidence: Evidence
    cap: int | None = None
    best: Combination = PLAIN
    estimate: float = 1.0
    """The speed-up of `best`, as the product of the gains that led to it."""
    alone: dict[str, Question] = field(default_factory=dict)
    tried: dict[str, Question] = field(default_factory=dict)
    """Each switch's last trial in combination: as an addition, or when it was left out again."""
    _missing: list[Question] = field(default_factory=list)
    _close_calls: list[Question] = field(default_factory=list)

    def __post_init__(self) -> None:
        for switch in self.switches.measurable():
            self.alone[switch.name] = frozenset(switch.needs), self.switches.add(PLAIN, switch.name)
        try:
            self._build()
        except _Unmeasured:
            self._take_the_best_guess()
            return
        try:
            self._ask(PLAIN, self.best)  # a short budget is better spent on this than on leaving out
            self._leave_each_out()
            self._ask(PLAIN, self.best)
        except _Unmeasured:
            return

    def fits(self, combination: Combination) -> bool:
        return self.cap is None or (self.evidence.memory(combination) or 0) <= self.cap

    def next_questions(self, alone_first: bool = False) -> list[Question]:
        """Most urgent first. All get one pair before any gets more, so a short budget gives a recipe.

        With `alone_first` it gives each switch's own interval instead.
        """
        unmeasured = list(filter(self._unmeasured, dict.fromkeys(self.alone.values())))
        if unmeasured:
            return unmeasured
        if alone_first:
            undecided = self._undecided(self.alone.values())
            lacking = [question for question, gain in undecided.items() if gain.interval is None]
            if lacking:
                return lacking
        if self._missing:
            return list(dict.fromkeys(self._missing))
        checks = [self.tried[name] for name in self.switches.ordered(self.best)]
        undecided = self._undecided([(PLAIN, self.best), *checks, *self.alone.values(), *self._close_calls])
        # Each in turn until it has an interval, and then the undecided ones evenly.
        return sorted(undecided, key=lambda question: max(undecided[question].pairs, FEWEST_PAIRS - 1))

    def _undecided(self, questions: Iterable[Question]) -> dict[Question, Gain]:
        gains = {question: self.evidence.gain(*question) for question in questions}
        return {question: gain for question, gain in gains.items() if gain and not gain.settled}

    def _unmeasured(self, question: Question) -> bool:
        failed = any(map(self.evidence.failure, question))
        return question[0] != question[1] and not failed and self.evidence.gain(*question) is None

    def _ask(self, base: Combination, head: Combination) -> Gain | None:
        if self._unmeasured((base, head)):
            self._missing.append((base, head))
            raise _Unmeasured
        return self.evidence.gain(base, head)

    def _move_to(self, best: Combination) -> None:
        onward = self.evidence.gain(self.best, best)
        back = self.evidence.gain(best, self.best)
        if onward:
            self.estimate *= onward.speed_up
        elif back:
            self.estimate /= back.speed_up
        self.best = best

    def _better(self, base: Combination, head: Combination) -> bool:
        gain = self._ask(base, head)
        if gain is None or not self.evidence.sound(head):
            return False
        if self.fits(base):
            return gain.pays and self.fits(head)
        share = (self.evidence.memory(head) or 0) / (self.evidence.memory(base) or 1)
        return self.fits(head) or share < _LESS_MEMORY or (gain.pays and share < _SAME_MEMORY)

    def _candidates(self) -> list[DeclaredSwitch]:
        """Most gain first, by the first pair alone: an order that changed would call for new comparisons."""
        first_pairs = {}
        for name, question in self.alone.items():
            gain = self.evidence.gain(*question)
            switch = self.switches.by_name[name]
            if not gain or not all(map(self.evidence.sound, question)):
                continue
            if self.cap or (gain.speed_up > _HOPELESS and not switch.for_memory):
                first_pairs[name] = self.evidence.comparisons[question].log_ratios()[0]
        return [self.switches.by_name[name] for name in sorted(first_pairs, key=first_pairs.__getitem__)]

    def _promising(self, name: str) -> bool:
        """By its latest trial in combination. Alone a step is noisier, and only a clear gain counts."""
        for base, head in reversed(self.evidence.comparisons):
            in_combination = head == self.switches.add(base, name) and (base, head) != self.alone[name]
            if not in_combination:
                continue
            gain = self.evidence.gain(base, head)
            if gain:
                return gain.pays
        gain = self.evidence.gain(*self.alone[name])
        if gain is None:
            return False
        if gain.interval:
            return gain.interval[0] > 1
        return gain.speed_up * CLOSE > 1

    def _likely_trials(self, candidates: Sequence[DeclaredSwitch]) -> Iterator[Question]:
        """What building will ask if each fares as it has so far. Asked together, they compile together."""
        base = self.best
        for switch in candidates:
            head = self.switches.add(base, switch.name)
            if self.switches.options(head) != self.switches.options(base):
                yield base, head
                if base < head and self._promising(switch.name):
                    base = head

    def _build(self) -> None:
        """Add switches one by one. One that gains nothing alone may, once the rest of the step is fast."""
        candidates = self._candidates()
        savers = [switch.name for switch in candidates if switch.for_memory]
        for index, switch in enumerate(candidates):
            base = self.best
            head = self.switches.add(base, switch.name)
            if self.switches.options(head) == self.switches.options(base):
                continue
            if self._unmeasured((base, head)):
                self._missing += filter(self._unmeasured, self._likely_trials(candidates[index:]))
            accepted = self._better(base, head)
            self.tried[switch.name] = base, head
            gain = self.evidence.gain(base, head)
            if accepted:
                self._move_to(head)
            elif gain and gain.pays and not self.fits(head):
                self._move_to(self._made_to_fit(base, head, savers))
            # Leaving out will check an addition, but not a refusal, nor a swap for an alternative.
            checked_later = accepted and base < head
            if gain and gain.speed_up > CLOSE and self.evidence.sound(head) and not checked_later:
                self._close_calls.append((base, head))

    def _take_the_best_guess(self) -> None:
        """Until building goes on. Trials made in advance hold, though on top of a switch since refused."""
        paths: dict[Combination, tuple[float, list[Question]]] = {self.best: (1.0, [])}
        for base, head in self.evidence.comparisons:
            gain = self.evidence.gain(base, head)
            is_new = base in paths and head not in paths and base < head
            if gain and is_new and self.evidence.sound(head) and self.fits(head):
                speed_up, steps = paths[base]
                paths[head] = speed_up * gain.speed_up, [*steps, (base, head)]
        speed_up, steps = max(paths.values(), key=lambda path: path[0])
        if speed_up * CLOSE <= 1:
            return
        for base, head in steps:
            self.tried |= dict.fromkeys(head - base, (base, head))
            self._move_to(head)

    def _made_to_fit(self, base: Combination, head: Combination, savers: Sequence[str]) -> Combination:
        """`head` with the first switch for memory that makes it better than `base`, or else `base`."""
        for saver in savers:
            lighter = self.switches.add(head, saver)
            if lighter != head and self._better(base, lighter):
                return lighter
        return base

    def _leave_each_out(self) -> None:
        for name in reversed(self.switches.ordered(self.best)):
            without = self.switches.remove(self.best, name)
            if self._unmeasured((without, self.best)):  # the others are likely to be asked too
                others = (
                    (self.switches.remove(self.best, n), self.best) for n in self.switches.ordered(self.best)
                )
                self._missing += [(without, self.best), *filter(self._unmeasured, others)]
            needed = self._better(without, self.best) or not self.evidence.sound(without)
            self.tried[name] = without, self.best
            if not needed:
                self._close_calls.append((without, self.best))
                self._move_to(without)
                self._leave_each_out()
                return
