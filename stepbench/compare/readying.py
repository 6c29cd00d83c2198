"""Makes a benchmark's variants ready for `run`: one after the other, so that each has the machine for its
set-up and its first steps. Only those that torch.compile will hold up on a GPU take them together."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from stepbench.compare import room
from stepbench.compare.fitting import DoesNotFit
from stepbench.measure import single
from stepbench.measure.live import Failed, LiveSide
from stepbench.measure.single import Listener
from stepbench.measure.timing import Schedule
from stepbench.process.worker import WorkerError


def may_compile_together(live: LiveSide) -> bool:
    """Of a side that is set up."""
    return live.on_gpu and live.result.value is None and bool(live.call("may_compile_beside_others"))


@dataclass
class Readying:
    schedule: Schedule
    on_start: Listener
    on_phase: Listener
    on_log: Listener | None
    may_give_up: bool = False
    failures: list[Failed] = field(default_factory=list)

    @contextmanager
    def _dropping_a_failure(self) -> Iterator[None]:
        try:
            yield
        except Failed as failed:
            self.failures.append(failed)
            single.pass_on_log(failed.side, self.on_log)
            failed.side.worker.close()

    def _left_of(self, sides: Sequence[LiveSide]) -> list[LiveSide]:
        return [live for live in sides if all(failed.side is not live for failed in self.failures)]

    def _ran_out_of_memory(self, live: LiveSide) -> bool:
        return any(failed.side is live and failed.error.kind == "memory" for failed in self.failures)

    def _warm_up_together(self, sides: Sequence[LiveSide]) -> None:
        self.on_start(", ".join(live.result.name for live in sides))
        self.on_phase("warming up")
        for live in sides:
            live.worker.group.resume()
            live.worker.send("warm_up", steps=self.schedule.warmup)
        for live in sides:
            with self._dropping_a_failure():
                live.note_warm_up(live.receive())
                if len(sides) > 1 and live.call("tunes_kernels"):
                    raise Failed(
                        live, WorkerError("error", "it tuned kernels while another variant compiled")
                    )
                live.worker.group.pause()

    def make_ready(self, sides: Sequence[LiveSide]) -> list[LiveSide]:
        """Those that did not fail, warm and paused."""
        for live in sides:  # they import torch side by side
            live.worker.send("count_steps")
        for live in sides:
            with self._dropping_a_failure():
                live.receive()
                live.worker.group.pause()
        compiling = []
        for live in self._left_of(sides):
            self.on_start(live.result.name)
            with self._dropping_a_failure(), live.awake():
                single.set_up(live, self.on_phase)
                if len(sides) > 1 and may_compile_together(live):
                    compiling.append(live)
                else:
                    single.warm_up(live, self.schedule, self.on_phase)
            # Only the first has the memory to itself.
            if self.may_give_up and live is sides[0] and self._ran_out_of_memory(live):
                raise DoesNotFit
        waiting = iter(compiling)
        while batch := list(itertools.islice(waiting, room.compiles_at_once())):
            self._warm_up_together(batch)
        return self._left_of(sides)
