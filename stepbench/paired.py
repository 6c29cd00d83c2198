"""The one paired comparison of two sides: pairs of fresh workers whose steps alternate."""

import dataclasses
import itertools
import math
import os
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import psutil

from stepbench import conditions, sequential
from stepbench.environment import cores
from stepbench.measure import Plan, note_failure
from stepbench.nursery import Nursery
from stepbench.record import Result
from stepbench.side import MALLOC, Side, Worker, WorkerError, nursery_for

_TURN_SECONDS = 0.01  # long enough that waking a worker is no part of it
_FEWEST_BLOCKS, _FEWEST_SECONDS, _MOST_SECONDS = 3, 1.5, 6.0
_MOST_STEPS = 5000  # of a side in a pair, or microsecond steps would fill the record
_PROFILED_SECONDS = 0.3
_BACKGROUND = 0.025  # above the rounding of the kernel's CPU times
# On small pages, which cache lines a process's tensors share is luck that lasts its whole life.
HUGE_PAGES = f"{MALLOC}:glibc.malloc.hugetlb=1"


@dataclass
class Trial:
    """What one worker gave."""

    seconds: list[float] = field(default_factory=list)
    queued: list[float] = field(default_factory=list)
    """For each step, the seconds that other programs held its core. Empty where that cannot be told."""
    outputs: list[Any] = field(default_factory=list)
    sync_sites: dict[str, int] = field(default_factory=dict)
    peak_bytes: int = 0

    def own_seconds(self) -> list[float]:
        return (
            [s - q for s, q in zip(self.seconds, self.queued, strict=True)] if self.queued else self.seconds
        )


@dataclass
class Pair:
    base: Trial
    head: Trial
    block: int
    """Steps of each side in one ABBA block."""
    wall_seconds: float = 0

    def log_ratios(self) -> list[float]:
        return sequential.block_log_ratios(self.base.own_seconds(), self.head.own_seconds(), self.block)

    def total_log_ratio(self) -> float:
        return math.log(sum(self.head.own_seconds()) / sum(self.base.own_seconds()))


@dataclass
class Comparison:
    """`base` and `head` hold each side's status, and all else that its first worker reported."""

    base: Result
    head: Result
    pairs: list[Pair] = field(default_factory=list)
    alternation: Literal["steps", "processes"] = "steps"
    operator_seconds: dict[str, dict[str, float]] = field(default_factory=dict)

    @property
    def measurable(self) -> bool:
        """False after a failure, and for a quantity, which needs no pairs."""
        return all(r.status == "ok" and r.value is None for r in (self.base, self.head))

    def log_ratios(self) -> list[float]:
        """One a pair, since a process has a speed of its own that its steps all share."""
        return [statistics.median(pair.log_ratios()) for pair in self.pairs]

    def total_log_ratios(self) -> list[float]:
        """The same from total times, which are noisier but see a stall in every tenth step."""
        return [pair.total_log_ratio() for pair in self.pairs]

    def ratio(self) -> float | None:
        """Head's time over base's."""
        return math.exp(statistics.fmean(self.log_ratios())) if self.pairs else None

    def interval(self, alpha: float) -> tuple[float, float] | None:
        return sequential.ratio_interval(self.log_ratios(), alpha)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"base": self.base.to_json(), "head": self.head.to_json()}

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> Self:
        pairs = [Pair(**p | {"base": Trial(**p["base"]), "head": Trial(**p["head"])}) for p in entry["pairs"]]
        base, head = Result.from_json(entry["base"]), Result.from_json(entry["head"])
        return cls(base, head, pairs, entry["alternation"], entry["operator_seconds"])


def _steady(side: Side) -> Side:
    tunables = {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", HUGE_PAGES)}
    return dataclasses.replace(side, environment={**tunables, **side.environment})


@contextmanager
def shared_nursery(side: Side) -> Iterator[Nursery | None]:
    """On a CPU, importing torch would be half of every pair. Both sides must come from the one nursery:
    whatever speed of its own it has would otherwise be in every pair alike, and pass for a difference."""
    if side.device == "cpu" and sys.platform == "linux" and not side.wrapper:
        with closing(nursery_for(_steady(side))) as nursery:
            yield nursery
    else:
        yield None


class _Failed(Exception):
    def __init__(self, runner: "_Runner", error: WorkerError) -> None:
        self.runner, self.error = runner, error


class _Runner:
    """One side of one pair."""

    def __init__(self, role: str, worker: Worker, result: Result) -> None:
        self.role, self.worker, self.trial = role, worker, Trial()
        self.result = dataclasses.replace(result)

    def receive(self) -> Any:
        try:
            return self.worker.receive()
        except WorkerError as error:
            raise _Failed(self, error) from None

    def call(self, method: str, **arguments: object) -> Any:
        self.worker.send(method, **arguments)
        return self.receive()

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Paused, a side's loader cannot work ahead unseen, nor its spinning threads slow the other."""
        self.worker.group.resume()
        yield
        self.worker.group.pause()

    @property
    def step_seconds(self) -> float:
        return min([self.result.first_step_seconds or 0, *self.result.warmup_seconds])


def _ask_all(runners: Sequence[_Runner], method: str, **arguments: object) -> list[Any]:
    for runner in runners:
        runner.worker.send(method, **arguments)
    return [runner.receive() for runner in runners]


def _warm_up(runners: Sequence[_Runner], plan: Plan) -> None:
    for runner, facts in zip(runners, _ask_all(runners, "warm_up", steps=plan.warmup), strict=True):
        runner.result.update(facts)
    for runner, sites in zip(runners, _ask_all(runners, "count_syncs"), strict=True):
        runner.result.sync_sites = runner.trial.sync_sites = sites
        runner.trial.outputs = runner.result.outputs


def _prepare(runners: Sequence[_Runner], plan: Plan) -> None:
    for runner, facts in zip(runners, _ask_all(runners, "set_up"), strict=True):
        runner.result.update(facts)
    steps = [runner for runner in runners if runner.result.value is None]
    # Thread pools that share cores spin against each other, which would pass for seconds of compiling.
    crowded = sum(runner.result.threads or 1 for runner in steps) > len(cores())
    for batch in [[runner] for runner in steps] if crowded else [steps]:
        _warm_up(batch, plan)
    for runner in runners:
        runner.worker.group.pause()


def _finish(runner: _Runner, operator_seconds: dict[str, dict[str, float]]) -> None:
    with runner.awake():
        runner.result.update(runner.call("summarize"))
        runner.trial.peak_bytes = runner.result.memory["peak"]
        if runner.role not in operator_seconds:
            steps = min(max(int(_PROFILED_SECONDS / runner.step_seconds), 1), 5)
            profiled = runner.call("count_operators", steps=steps)
            runner.result.counts, operator_seconds[runner.role] = profiled["counts"], profiled["seconds"]


def _quietest_core() -> int:
    load = psutil.cpu_percent(0.05, percpu=True)
    return min(reversed(cores()), key=lambda core: load[core] if core < len(load) else 100)


def _alternate(first: _Runner, second: _Runner, precision: float, most_seconds: float) -> int:
    """Run ABBA blocks until the ratio is known to `precision`, within limits. Returns the block size."""
    turn = min(math.ceil(_TURN_SECONDS / max(first.step_seconds, second.step_seconds)), 200)
    core, start, both = _quietest_core(), time.monotonic(), (first, second)
    background = [runner.worker.group.background_seconds() for runner in both]
    samples: dict[_Runner, list[tuple[float, float]]] = {first: [], second: []}
    for blocks in itertools.count(1):
        for runner in (first, second, second, first):
            with runner.awake():
                samples[runner] += runner.call("take_turn", steps=turn, core=core)
        elapsed, full = time.monotonic() - start, len(samples[first]) >= _MOST_STEPS
        if blocks < _FEWEST_BLOCKS or (elapsed < _FEWEST_SECONDS and not full):
            continue
        # A step with threads or processes of its own may be queueing behind those, and on a GPU the
        # queueing overlaps the work. Only otherwise is it all the fault of other programs.
        alone = first.worker.side.device == "cpu" and all(
            runner.worker.group.background_seconds() - before < _BACKGROUND * elapsed
            for runner, before in zip(both, background, strict=True)
        )
        for runner in both:
            runner.trial.seconds = [seconds for seconds, _ in samples[runner]]
            runner.trial.queued = [queued for _, queued in samples[runner] if alone]
        error = sequential.median_error(Pair(first.trial, second.trial, 2 * turn).log_ratios())
        if full or elapsed >= most_seconds or error <= precision:
            break
    return 2 * turn


class Comparer:
    """Adds pairs to a comparison. The caller decides when there are enough."""

    def __init__(
        self,
        base: Side,
        head: Side,
        comparison: Comparison,
        plan: Plan,
        precision: float,
        nursery: Nursery | None = None,
    ) -> None:
        """`precision` is the relative error that each pair's ratio should have at most."""
        self.comparison, self._plan, self._precision = comparison, plan, precision
        self._sides, self._nursery = {"base": base, "head": head}, nursery

    def _start(self, role: str, stack: ExitStack) -> _Runner:
        worker = stack.enter_context(Worker(_steady(self._sides[role]), self._plan.timeout, self._nursery))
        return _Runner(role, worker, getattr(self.comparison, role))

    def _together(self, roles: Sequence[str]) -> tuple[list[_Runner], int]:
        with ExitStack() as stack:
            start = time.monotonic()
            runners = [self._start(role, stack) for role in roles]
            # On a GPU one after the other, or each would tune its kernels on a card that the other is using.
            for batch in [runners] if self._sides["head"].device == "cpu" else [[r] for r in runners]:
                _prepare(batch, self._plan)
            if any(runner.result.value is not None for runner in runners):
                return runners, 0
            # No number of steps averages out a process's own speed. Where fresh ones are cheap, they
            # narrow the interval sooner than a longer pair does.
            most_seconds = min((time.monotonic() - start) / 2, _MOST_SECONDS)
            with conditions.Watch([r.worker.group for r in runners], runners[0].result.device) as watch:
                block = _alternate(runners[0], runners[1], self._precision, most_seconds)
            for runner in runners:
                runner.result.conditions = watch.conditions
                _finish(runner, self.comparison.operator_seconds)
        return runners, block

    def _apart(self, roles: Sequence[str]) -> tuple[list[_Runner], int]:
        runners: list[_Runner] = []
        for role in roles:
            with ExitStack() as stack:
                runner = self._start(role, stack)
                _prepare([runner], self._plan)
                # The second takes as many steps as the first, so that both see the same batches.
                steps, seconds = (len(runners[0].trial.seconds), 0.0) if runners else (6, _FEWEST_SECONDS)
                with runner.awake(), conditions.Watch([runner.worker.group], runner.result.device) as watch:
                    runner.trial.seconds = runner.call("time_steps", at_least=steps, seconds=seconds)
                runner.result.conditions = watch.conditions
                _finish(runner, self.comparison.operator_seconds)
            runners.append(runner)
        return runners, 1

    def add_pair(self) -> None:
        """A failure ends up in the status of the side that failed, and `measurable` turns false."""
        comparison, start = self.comparison, time.monotonic()
        roles = ("head", "base") if len(comparison.pairs) % 2 else ("base", "head")
        try:
            runners, block = (self._together if comparison.alternation == "steps" else self._apart)(roles)
        except _Failed as failed:
            if failed.error.kind == "memory" and comparison.alternation == "steps":
                comparison.alternation, comparison.pairs = "processes", []
                comparison.operator_seconds.clear()
                return self.add_pair()
            return note_failure(getattr(comparison, failed.runner.role), failed.error)
        by_role = {runner.role: runner for runner in runners}
        if not comparison.pairs:
            comparison.base, comparison.head = by_role["base"].result, by_role["head"].result
            comparison.base.seconds, comparison.head.seconds = [], []
        if comparison.measurable:
            base, head = by_role["base"].trial, by_role["head"].trial
            comparison.pairs.append(Pair(base, head, block, time.monotonic() - start))
            comparison.base.seconds += base.seconds
            comparison.head.seconds += head.seconds
        return None
