"""Which questions share a round, and with which compile caches each combination starts.

In a round every side has one fresh worker, and the workers take turns. Each question gets one pair from it.
"""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stepbench.compare import room
from stepbench.compare.rounds import Alone, Participant
from stepbench.compare.sequential import FEWEST_PAIRS
from stepbench.host.cpu import cores
from stepbench.host.memory import available_bytes
from stepbench.measure.single import blank
from stepbench.tune.recipe.evidence import Evidence, Question
from stepbench.tune.recipe.switches import Combination, SwitchSet

_FEWEST_PLACES = 4
_MOST_PLACES = 12
_MARGIN_ON_A_GUESS = 1.25


@dataclass
class Scheduler:
    switches: SwitchSet
    evidence: Evidence
    scratch: Path
    missed: Counter[Question] = field(default_factory=Counter)
    """How often each got no pair in a shared round."""
    alone: dict[Combination, Alone] = field(default_factory=dict)
    _caches: dict[Combination, int] = field(default_factory=dict)
    _numbers: "itertools.count[int]" = field(default_factory=itertools.count)

    def _memory(self, side: Combination) -> float:
        """Until it is measured, a guess from the largest part of it that is."""
        parts = [part for question in self.evidence.comparisons for part in question if part <= side]
        for part in sorted(parts, key=len, reverse=True):
            needed = self.evidence.memory(part)
            if needed and part == side:
                return needed
            if needed:
                return needed * _MARGIN_ON_A_GUESS
        return math.inf

    def _fit(self, sides: Collection[Combination]) -> bool:
        free = self.switches.facts["device"].get("bytes") or available_bytes()
        return sum(self._memory(side) + room.CONTEXT_BYTES for side in sides) <= room.USABLE_MEMORY * free

    def _needs_a_pair(self, question: Question) -> bool:
        """A first miss may come from a side whose memory was not known, which a pair then tells."""
        comparison = self.evidence.comparisons.get(question)
        if comparison is None:
            return False
        if comparison.only_long:
            return True
        misses_allowed = 1 if comparison.pairs else 0
        return self.missed[question] > misses_allowed or comparison.alternation == "processes"

    def choose(self, questions: Sequence[Question], places: float) -> list[Question]:
        """The first, and as many more as `places` sides and the memory allow."""
        taken = [each.pairs[0].head.host_bytes for each in self.evidence.comparisons.values() if each.pairs]
        on_the_host = room.workers_on_the_host(max(taken, default=0))
        places = min(places, max(len(cores()), _FEWEST_PLACES), _MOST_PLACES, on_the_host)
        chosen = [questions[0]]
        if self._needs_a_pair(questions[0]):
            return chosen
        for question in questions[1:]:
            sides = {side for each in (*chosen, question) for side in each}
            if not self._needs_a_pair(question) and len(sides) <= places and self._fit(sides):
                chosen.append(question)
        return chosen

    def _start_with(self, combination: Combination, caches: int | None, alone: Alone) -> None:
        """`caches` is the number of a folder to share, or None for an empty one."""
        if caches is None:
            caches = next(self._numbers)
        self._caches[combination] = caches
        tuners = [side for side, when in self.alone.items() if when == "always"]
        # A script that is found to tune has to start again, so whatever tuned once is expected to.
        has_a_tuner = bool(self.switches.plain.script) and any(side <= combination for side in tuners)
        self.alone[combination] = "always" if combination in tuners or has_a_tuner else alone

    def participants(
        self, questions: Sequence[Question], priced: Collection[Question]
    ) -> dict[Combination, Participant]:
        """A `priced` question reports its compile time, so its first head starts with empty caches.

        Any other new side shares those of its opponent. That saves compiling, and gives both the same
        choice of kernels, whose luck no number of pairs would average out.
        """
        for question in sorted(questions, key=lambda question: question not in priced):
            base, head = question
            cold = question in priced and self.evidence.gain(base, head) is None
            if cold:
                self._start_with(head, None, "first steps")
            for side, other in ((base, head), (head, base)):
                if side in self._caches:
                    continue
                if cold:  # its own first steps are what the head's are priced against
                    self._start_with(side, None, "first steps")
                elif self.alone.get(other) == "always":  # the other tunes, so this one is likely to
                    self._start_with(side, self._caches.get(other), "first steps")
                else:
                    self._start_with(side, self._caches.get(other), "if it tunes")
        return {side: self._participant(side) for side in dict.fromkeys(itertools.chain(*questions))}

    def learn(self, participants: Mapping[Combination, Participant]) -> None:
        """From a round that has ended."""
        for side, participant in participants.items():
            found_to_tune = self.alone[side] == "if it tunes" and participant.alone == "always"
            if found_to_tune and not participant.observed.seconds:
                self._caches[side] = next(self._numbers)  # Triton can store what it chose beside the others
            self.alone[side] = participant.alone

    def _participant(self, combination: Combination) -> Participant:
        folder = self.scratch / f"{self._caches[combination]:06}"
        caches = {
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
            "TRITON_CACHE_DIR": str(folder / "triton"),
        }
        plain = self.switches.plain
        options = self.switches.options(combination)
        side = dataclasses.replace(plain, options=options, environment={**plain.environment, **caches})
        # A few runs show how far its weights' movement varies by itself.
        weighed = len(self.evidence.movements(combination)) < FEWEST_PAIRS
        wanted = {"weights": weighed, "energy": self.evidence.watts(combination) is None}
        checks = frozenset(check for check, is_wanted in wanted.items() if is_wanted)
        return Participant(side, blank(side, self.switches.entry), self.alone[combination], checks)
