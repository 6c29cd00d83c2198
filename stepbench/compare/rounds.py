"""A round: a fresh worker for each of two or more sides, made ready together and ended together."""

import dataclasses
import os
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal

from stepbench.compare.comparison import Observed
from stepbench.compare.weights import Movement
from stepbench.core.diagnosis import Diagnosis
from stepbench.core.side import Side
from stepbench.host.memory import available_bytes
from stepbench.measure import diagnosing, energy, leaks, sync_rates
from stepbench.measure.live import Failed, LiveSide, ask_all, close_all, summarize, would_share_cores
from stepbench.measure.timing import Schedule
from stepbench.process.launcher import Launcher
from stepbench.process.worker import MALLOC

# On small pages, which cache lines a process's tensors share is luck that lasts its whole life.
HUGE_PAGES = f"{MALLOC}:glibc.malloc.hugetlb=1"
_SYNC_SECONDS = 2.2
_FEWEST_SYNC_STEPS = 10
_CATCH_UP_SECONDS = 2
_PROFILED_SECONDS = 0.3

Alone = Literal["always", "first steps", "untried", "if it tunes", "never"]
"""When a worker needs the GPU to itself before timing: kernels that cuDNN or Triton's autotuner picks on a
shared card are chosen by chance. torch.compile goes by each kernel's fastest run, which neighbours seldom
move, so `if it tunes` compiles beside them. `untried` is `first steps`, unless set-up turns out to tune.
A script takes its first step beside others unless it is `always`, and starts again if it tuned there."""


def steadied(side: Side) -> Side:
    steady = {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", HUGE_PAGES)}
    return dataclasses.replace(side, environment={**steady, **side.environment})


def on_one_thread_if_cpu(side: Side, device: str | None) -> Side:
    """Threads that wait for each other multiply a shared machine's noise."""
    if device == "cpu" and side.threads is None:
        return dataclasses.replace(side, threads=1)
    return side


@dataclass(eq=False)
class Participant(LiveSide):
    """One side of one round."""

    alone: Alone = "always"
    """The round changes this to what the side's later workers need, if they keep its compile caches."""
    checks: frozenset[str] = frozenset()
    """The costly checks to make, of `weights`, `leaks`, `energy`, `syncs`, `operators` and `diagnosis`."""
    observed: Observed = field(default_factory=Observed)
    operator_seconds: dict[str, float] | None = None
    diagnosis: Diagnosis | None = None
    diagnosis_error: str = ""


class Round(ExitStack):
    """Inside its context: `prepare`, then timing, then `finish`.

    A worker's failure raises `Failed`. Among more than two, one that fails to prepare is only dropped.
    """

    def __init__(self, sides: Sequence[Participant], schedule: Schedule, launcher: Launcher) -> None:
        super().__init__()
        self.sides = list(sides)
        self.is_shared = len(sides) > 2
        self.preparing_seconds = 0.0
        self._schedule = schedule
        self._launcher = launcher
        self._memory_before: dict[Participant, leaks.Reading] = {}

    def in_order(self, sides: Collection[Participant]) -> list[Participant]:
        return [side for side in self.sides if side in sides]

    def drop(self, side: Participant) -> None:
        self.sides.remove(side)
        side.worker.close()

    def _ask(
        self, batch: Sequence[Participant], method: str, **arguments: object
    ) -> Iterator[tuple[Participant, Any]]:
        batch = [side for side in batch if side in self.sides]
        for side in batch:
            side.worker.send(method, **arguments)
        for side in batch:
            try:
                yield side, side.receive()
            except Failed:
                if not self.is_shared:
                    raise
                self.drop(side)

    def _set_up(self, batch: Sequence[Participant]) -> None:
        for side, facts in self._ask(batch, "set_up"):
            side.result.update(facts)
        suites = [side for side in batch if side.on_gpu and not side.side.script]
        for side, memory in self._ask(suites, "memory"):
            side.observed.set_up_bytes = memory["reserved"]

    def _warm_up(self, batch: Sequence[Participant]) -> None:
        stepping = [side for side in batch if side.result.value is None]
        weighed = [side for side in stepping if "weights" in side.checks]
        list(self._ask(weighed, "watch_weights"))
        for side, facts in self._ask(stepping, "warm_up", steps=self._schedule.warmup):
            side.note_warm_up(facts)
            side.observed.outputs = side.result.outputs
        for side, movements in self._ask(weighed, "weight_movements"):
            if movements is not None:
                side.observed.weights = [Movement(**fields) for fields in movements]
        # This also collects the garbage of set-up, which a timed step would otherwise pay for.
        self._memory_before.update(self._ask(stepping, "memory_in_use"))
        for side in batch:
            if side in self.sides:
                side.worker.group.pause()

    def _prepare_on_a_cpu(self) -> None:
        self._set_up(self.sides)
        if not would_share_cores(self.sides):
            self._warm_up(list(self.sides))
            return
        for side in list(self.sides):
            self._warm_up([side])

    def _who(self, *whens: Alone) -> list[Participant]:
        return [side for when in whens for side in self.sides if side.alone == when]

    def _learn(self, side: Participant) -> None:
        with side.awake():
            side.alone = "always" if side.call("tunes_kernels") else "never"

    def _start_workers(self, sides: Sequence[Participant]) -> None:
        workers = self._launcher.start([steadied(side.side) for side in sides], self._schedule.timeout)
        for side, worker in zip(sides, workers, strict=True):
            side.worker = worker
            self.enter_context(worker)

    def _start_again_alone(self, sides: Sequence[Participant]) -> None:
        for side in sides:
            side.worker.close()
            side.alone = "always"
        self._start_workers(sides)

    def _may_have_tuned(self, sides: Sequence[Participant]) -> bool:
        answers = [*self._ask(sides, "has_compiled"), *self._ask(sides, "tunes_kernels")]
        return any(answer for _, answer in answers)

    def _settle_the_untried(self) -> None:
        """Most set-ups choose no kernels, so they are tried together, and done again in turn if they may."""
        untried = self._who("untried")
        for side in untried:
            side.alone = "first steps"
        if self._may_have_tuned(untried):
            self._start_again_alone(self.sides)

    def _prepare_on_a_gpu(self) -> None:
        self._set_up(self._who("first steps", "untried", "if it tunes", "never"))
        self._settle_the_untried()
        if self.is_shared:
            for side, compiled in self._ask(self._who("first steps"), "has_compiled"):
                if compiled:  # in set-up, among the others
                    side.alone = "always"
                    self.drop(side)
        for side, tunes in self._ask(self._who("if it tunes"), "tunes_kernels"):
            if tunes or not self.is_shared:  # a pair cannot drop a side that turns out to
                side.alone = "first steps"
        in_turn = self._who("first steps", "always")
        self._warm_up(self._who("if it tunes", "never"))
        for side in self._who("if it tunes"):
            self._learn(side)
            if side.alone == "always":
                self.drop(side)
        self._prepare_in_turn(in_turn)

    def _prepare_in_turn(self, sides: Sequence[Participant]) -> None:
        for side in sides:
            if side.alone == "always":
                self._set_up([side])
            self._warm_up([side])
            if side in self.sides:
                self._learn(side)

    def _prepare_scripts_on_a_gpu(self) -> None:
        """A script's set-up takes in its first step, so whether it tunes shows only afterwards."""
        unknown = self._who("first steps", "untried", "if it tunes")
        together = [*unknown, *self._who("never")]
        self._set_up(together)
        tuners = [side for side, tunes in self._ask(unknown, "tunes_kernels") if tunes and len(together) > 1]
        # Their second start finds its compiling done, so the first one's times are the true ones.
        start_times = dict(self._ask(tuners, "start_times"))
        self._start_again_alone(list(start_times))
        in_turn = [side for side in self.sides if side.alone != "never"]
        self._warm_up(self._who("never"))
        self._prepare_in_turn(in_turn)
        for side, times in start_times.items():
            side.result.update(times)

    def prepare(self, waiting: Sequence[Participant] = ()) -> None:
        """Afterwards every worker is warm, and paused. Those `waiting` are only set up, for `go_on_with`."""
        start = time.monotonic()
        free_before = available_bytes()
        first = self.sides[0].side
        self._start_workers([*self.sides, *waiting])
        for side in waiting:
            side.worker.send("set_up")
        if first.device == "cpu":
            self._prepare_on_a_cpu()
        elif first.script:
            self._prepare_scripts_on_a_gpu()
        else:
            self._prepare_on_a_gpu()
        if first.script:  # each warms up for as long as it needs
            self._catch_up(self.sides)
        for side in waiting:
            side.result.update(side.receive())
            side.worker.group.pause()
        self.preparing_seconds = time.monotonic() - start
        taken = max(free_before - available_bytes(), 0)
        for side in (*self.sides, *waiting):
            side.observed.host_bytes = taken // (len(self.sides) + len(waiting))

    def go_on_with(self, waiting: Sequence[Participant]) -> None:
        """After `finish`. They take the others' place, and warm up together."""
        self.preparing_seconds *= len(waiting) / len(self.sides)
        self.sides = list(waiting)
        for side in waiting:
            side.worker.group.resume()
        self._warm_up(waiting)

    def _catch_up(self, sides: Sequence[Participant]) -> None:
        """Times and syncs can depend on the batch, so the sides are brought to the same one."""
        done = ask_all(sides, "count_steps")
        for side, steps in zip(sides, done, strict=True):
            if (max(done) - steps) * side.pace < _CATCH_UP_SECONDS:
                ask_all([side], "take_steps", steps=max(done) - steps)

    def _checked_for(self, check: str) -> list[Participant]:
        return [side for side in self.sides if check in side.checks]

    def _read_memory(self) -> dict[Participant, leaks.Reading]:
        sides = self._checked_for("leaks")
        return dict(zip(sides, ask_all(sides, "memory_in_use"), strict=True))

    def look_for_leaks_from_here(self) -> None:
        """What a worker is asked can take memory once, and it takes seconds to tell that from a leak."""
        self._memory_before |= self._read_memory()

    def _check_syncs(self) -> None:
        if not (sides := self._checked_for("syncs")):
            return
        self._catch_up(sides)
        steps = max(min(side.steps_in(_SYNC_SECONDS) for side in sides), _FEWEST_SYNC_STEPS)
        for side, rates in zip(sides, sync_rates.watch(dict.fromkeys(sides, steps)), strict=True):
            side.result.sync_sites = side.observed.sync_sites = rates.sites
            side.result.sync_steps = side.observed.sync_steps = rates.steps
            side.observed.syncs_seen_once = rates.seen_once

    def _count_operators(self) -> None:
        for side in self._checked_for("operators"):
            steps = min(max(int(_PROFILED_SECONDS / side.pace), 1), 5)
            (found,) = ask_all([side], "count_operators", steps=steps)
            side.result.counts = found["counts"]
            side.operator_seconds = found["seconds"]

    def _diagnose(self) -> None:
        for side in self._checked_for("diagnosis"):
            try:
                with side.awake():
                    side.diagnosis = diagnosing.of_steps(side, synchronise=True)
                    side.diagnosis.loader = diagnosing.of_loader(side)
            except Failed as failed:  # it explains a verdict, and must not change one
                side.diagnosis_error = str(failed.error)

    def finish(self) -> None:
        """Make the checks that cost time, in steps that are not timed, and end the workers."""
        memory_after = self._read_memory()
        summarize(self.sides)
        for side in self.sides:
            side.observed.peak_bytes = side.result.memory["peak"]
        for side, after in memory_after.items():
            side.observed.growth = leaks.since(side, self._memory_before[side], after)
        for side in self._checked_for("energy"):
            energy.measure(side)
        self._check_syncs()
        self._count_operators()
        self._diagnose()
        close_all(self.sides)
