"""Measures the variants of a benchmark in turns, so that their speed-ups are free of the machine's drift."""

import itertools
import statistics
import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from stepbench.compare import early_import, fitting, sequential
from stepbench.compare.readying import Readying
from stepbench.compare.speed_up import speed_up
from stepbench.core.record import Result
from stepbench.measure import single
from stepbench.measure.catalog import Catalog, Entry
from stepbench.measure.live import Failed, LiveSide, ask_all, close_all
from stepbench.measure.single import Listener, blank, note_failure
from stepbench.measure.timing import Schedule, time_sides
from stepbench.process.launcher import Launcher

_SECONDS_FOR_MORE_PAIRS = 40  # of a whole run, shared among its benchmarks
# These would go no differently in a worker that ran alone.
_OWN_FAULTS = ("skip", "input", "timeout")


def _counted_turns(result: Result) -> list[float]:
    """Whole periods may have been counted, and the ratio of a pair is of what was counted."""
    assert result.mean
    turns = result.turns[0] if result.turns else [result.mean]
    scale = result.mean / statistics.fmean(turns)
    return [scale * seconds for seconds in turns]


@dataclass
class Run:
    """Measures a catalog, the variants of each benchmark together."""

    catalog: Catalog
    schedule: Schedule
    pairs: int | None = None
    """How many fresh workers each variant gets. By default one, or four where that takes seconds."""
    on_start: Listener = single.ignore
    on_phase: Listener = single.ignore
    on_log: Listener | None = None
    may_give_up: bool = False
    """Whether a variant that does not fit in memory raises `DoesNotFit`."""

    def _start(
        self, sides: Sequence[LiveSide], launcher: Launcher, stack: ExitStack, *, may_give_up: bool = False
    ) -> tuple[list[LiveSide], list[Failed]]:
        """Those that are then ready, and the failures of the rest."""
        workers = launcher.start([live.side for live in sides], self.schedule.timeout)
        for live, worker in zip(sides, workers, strict=True):
            live.worker = worker
            stack.enter_context(worker)
        readying = Readying(self.schedule, self.on_start, self.on_phase, self.on_log, may_give_up)
        return readying.make_ready(sides), readying.failures

    def _first_pair(self, sides: Sequence[LiveSide], launcher: Launcher) -> list[Failed]:
        with ExitStack() as stack:
            ready, failures = self._start(sides, launcher, stack, may_give_up=self.may_give_up)
            if early_import.came_too_soon(launcher, ready):
                stack.close()
                launcher.stop_preloading(sides[0].side)
                return self._first_pair_anew(sides, launcher)
            stepping = [live for live in ready if live.result.value is None]
            try:
                if stepping:
                    single.time_and_count(stepping, self.schedule, self.on_phase)
            except Failed as failed:
                failures.append(failed)
                others = [live for live in stepping if live is not failed.side]
            else:
                others = []
            for live in ready:
                single.pass_on_log(live, self.on_log)
            close_all(ready)
        if others:
            failures += self._first_pair_anew(others, launcher)
        return failures

    def _first_pair_anew(self, sides: Sequence[LiveSide], launcher: Launcher) -> list[Failed]:
        for live in sides:
            live.result = blank(live.side, self._entry(live))
        return self._first_pair(sides, launcher)

    def _entry(self, live: LiveSide) -> Entry:
        return next(entry for entry in self.catalog.entries if entry.name == live.side.name)

    def _time_again(self, sides: Sequence[LiveSide], launcher: Launcher) -> list[list[float]] | None:
        """The mean step time in each turn, of a fresh worker for each side. None if one failed."""
        fresh = [LiveSide(live.side, blank(live.side, self._entry(live))) for live in sides]
        with ExitStack() as stack:
            _, failures = self._start(fresh, launcher, stack)
            if failures:
                return None
            try:
                ask_all(fresh, "memory_in_use")  # which collects the garbage of set-up
                self.on_phase("timing")
                time_sides(fresh, self.schedule)
            except Failed:
                return None
        return [_counted_turns(live.result) for live in fresh]

    def _add_pairs(self, sides: Sequence[LiveSide], launcher: Launcher, count: int) -> None:
        """A failure leaves the speed-ups with the pairs that they have."""
        for number in range(count):
            order = sides if number % 2 else sides[::-1]
            timed = self._time_again(order, launcher)
            if timed is None:
                return
            for live, turns in zip(order, timed, strict=True):
                live.result.turns.append(turns)

    def _add_pairs_apart(self, sides: Sequence[LiveSide], launcher: Launcher, count: int) -> None:
        """For variants that cannot run together. Drift is then part of how the pairs differ."""
        turns = {live: live.result.turns or [_counted_turns(live.result)] for live in sides}
        for number in range(count):
            for live in sides if number % 2 else sides[::-1]:
                timed = self._time_again([live], launcher)
                if timed is None:
                    return
                turns[live] = turns[live] + timed
        for live in sides:
            live.result.turns = turns[live]

    def _measure_group(self, entries: Sequence[Entry], launcher: Launcher, spare: float) -> list[Result]:
        start = time.monotonic()
        sides = [LiveSide(self.catalog.side(e), blank(self.catalog.template, e)) for e in entries]
        runnable = [live for live in sides if live.result.status == "ok"]
        failures = self._first_pair(runnable, launcher) if runnable else []
        seconds = time.monotonic() - start
        for failed in failures:
            live = failed.side
            ran_alone = len(runnable) == 1 and not single.may_have_run_out(failed, self.schedule)
            if ran_alone or failed.error.kind in _OWN_FAULTS:
                note_failure(live.result, failed.error)
            else:  # the other variants may have held the memory, a port or a file
                self.on_start(live.result.name)
                live.result = single.measure(
                    live.side, self._entry(live), self.schedule, self.on_phase, self.on_log
                )
            if self.may_give_up and live.result.failure == "memory":
                raise fitting.DoesNotFit
        timed = [live for live in sides if live.result.mean]
        pairs = self.pairs or sequential.FEWEST_PAIRS
        paired = [live for live in timed if live.result.turns]
        if len(timed) > max(len(paired), 1) and (self.pairs or 0) >= sequential.FEWEST_PAIRS:
            self._add_pairs_apart(timed, launcher, pairs - 1)
        elif len(paired) > 1 and (self.pairs or (pairs - 1) * seconds <= spare):
            self._add_pairs(paired, launcher, pairs - 1)
        for live in timed[1:]:
            live.result.paired = speed_up(timed[0].result, live.result)
        return [live.result for live in sides]

    def _measure_what_fits(self, entries: Sequence[Entry], launcher: Launcher, spare: float) -> list[Result]:
        def measure(catalog: Catalog, may_give_up: bool) -> list[Result]:
            run = replace(self, catalog=catalog, may_give_up=may_give_up)
            return run._measure_group(entries, launcher, spare)

        return fitting.measure_what_fits(self.catalog, entries, measure)

    def results(self) -> Generator[list[Result], None, None]:
        """Those of each benchmark, in the catalog's order."""
        groups = [list(entries) for _, entries in itertools.groupby(self.catalog.entries, _group)]
        spare = _SECONDS_FOR_MORE_PAIRS / max(sum(len(entries) > 1 for entries in groups), 1)
        # On a CPU the memory is the resident size, which a fork would understate.
        with Launcher(forks=self.catalog.template.device != "cpu") as launcher:
            variants = [entry for entries in groups if len(entries) > 1 for entry in entries]
            early_import.start(launcher, [self.catalog.side(entry) for entry in variants])
            for entries in groups:
                yield self._measure_what_fits(entries, launcher, spare)


def _group(entry: Entry) -> str:
    return entry.name.rpartition("/")[0] if entry.variant else entry.name
