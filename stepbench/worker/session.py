"""One side inside its worker. The parent calls these methods by name; they return JSON values."""

import math
import os
import platform
import statistics
from collections.abc import Callable
from typing import Any

import torch

from stepbench.core.side import Side
from stepbench.worker import compiling, memory, outputs, prefetch, slowdown, syncs, trace
from stepbench.worker.imports import Checkout
from stepbench.worker.objects import live
from stepbench.worker.process_settings import SettingsWatch
from stepbench.worker.speed_ups.applying import Applied
from stepbench.worker.stepping import OneStep, Steps, T, plain_step
from stepbench.worker.stretch import Length, Stretch
from stepbench.worker.timer import time_once

OUTPUT_STEPS = 5


class Session:
    """Times and checks steps. Each kind of side adds how it is set up and warmed up."""

    def __init__(self, side: Side, checkout: Checkout, settings: SettingsWatch, applied: Applied) -> None:
        self.side = side
        self.checkout = checkout
        self.settings = settings
        self.applied = applied
        self.compiles = compiling.CompileWatch()
        self.steps_done = 0
        self.last_step: float = math.inf
        self.pace = 1.0
        """About how many seconds a step takes, by the latest ones."""
        self.marks: Any = None
        """Under `stepbench profile`, what the step's stages are told to."""
        self.busiest_loader: dict[str, Any] | None = None
        """Once it has been diagnosed, what its loader's workers make their batches from."""
        self._card_slowdown: slowdown.OnACard | None = None

    @property
    def device(self) -> torch.device:
        raise NotImplementedError

    def set_up_with_marks(self, mark: Callable[[str], None]) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def steps_left(self) -> float:
        return self.last_step - self.steps_done

    def facts(self) -> dict[str, Any]:
        """What the step runs on."""
        device: dict[str, Any] = {"type": self.device.type}
        if self.device.type == "cuda":
            card = torch.cuda.get_device_properties(self.device)
            device |= {"name": card.name, "uuid": f"GPU-{card.uuid}", "bytes": card.total_memory}
        versions = {"python": platform.python_version(), "torch": torch.__version__}
        return {"device": device, "threads": torch.get_num_threads(), "versions": versions}

    def advance(self, step: OneStep = plain_step) -> Steps[tuple[float, Any]]:
        """Take one step from an idle device. Its seconds, and what it returned."""
        seconds, returned = yield from time_once(step, self.device)
        self.steps_done += 1
        self.pace = seconds
        return seconds, outputs.checked(returned, self.steps_done)

    def survey(self) -> dict[str, Any]:
        return self.applied.survey(self.device)

    def has_compiled(self) -> bool:
        return compiling.has_compiled()

    def tunes_kernels(self) -> bool:
        return compiling.tunes_kernels()

    def may_compile_beside_others(self) -> bool:
        return compiling.may_compile_beside_others()

    def has_threads(self) -> bool:
        return prefetch.has_threads()

    def _slowed_step(self) -> Steps[OneStep]:
        if not self.side.slowdown:
            return plain_step
        if self.device.type != "cuda":
            return slowdown.on_a_cpu(self.side.slowdown)
        if self._card_slowdown is None:
            # For the pace with host and card overlapping. Few steps, as they add to a calibration's times.
            yield from self.stretch(Length(at_least=1, at_most=3, seconds=0.1, lead_in=1))
            self._card_slowdown = slowdown.OnACard()
        return self._card_slowdown.slowed(self.side.slowdown * self.pace)

    def without_compiling(self, work: Callable[[], Steps[T]]) -> Steps[T]:
        """Timed work. Compilation inside it would pass for slow steps."""
        with self.compiles.forbidding():
            return (yield from work())

    def stretch(
        self, length: Length, step: OneStep = plain_step, *, drain: bool = False
    ) -> Steps[dict[str, Any]]:
        """Time consecutive steps. With `drain`, the lead-in also uses up what was prefetched."""
        queues = prefetch.Queues() if drain else None

        def work() -> Steps[dict[str, Any]]:
            stretch = Stretch(step, self.device, self.steps_done, self.pace, self.steps_left)
            if queues:
                yield from stretch.drain(queues)
            timed = yield from stretch.time(length)
            self.steps_done += stretch.steps
            return timed

        timed = yield from self.without_compiling(work)
        self.pace = statistics.fmean(timed["seconds"])
        return timed

    def time_steps(
        self, drain: bool = False, core: int | None = None, shared: bool = False, **length: Any
    ) -> Steps[dict[str, Any]]:
        """One stretch of a `Length`, begun on `core`. `shared` says that other workers hold memory too."""
        # Cores differ in speed, so the sides of a pair start on the same. Confining them to it would
        # slow a step that uses several.
        if hasattr(os, "sched_setaffinity") and core in (allowed := os.sched_getaffinity(0)):
            os.sched_setaffinity(0, {core})
            os.sched_setaffinity(0, allowed)
        retries = self._allocation_retries()
        step = yield from self._slowed_step()
        timed = yield from self.stretch(Length(**length), step, drain=drain)
        self.pace /= 1 + self.side.slowdown
        if shared and self._allocation_retries() > retries:
            raise MemoryError("beside the other workers, the step had to empty its cache to go on")
        return timed

    def _allocation_retries(self) -> int:
        if self.device.type != "cuda":
            return 0
        return torch.cuda.memory_stats_as_nested_dict(self.device).get("num_alloc_retries", 0)

    def count_steps(self) -> int:
        return self.steps_done

    def take_steps(self, steps: int) -> Steps[None]:
        for _ in range(int(min(steps, self.steps_left))):
            yield from self.advance()

    def counted_step(self) -> Steps[object]:
        yield
        self.steps_done += 1
        return None

    def count_syncs(
        self, steps: int, key: Callable[[str], Any] = str, step: OneStep | None = None
    ) -> Steps[dict[Any, list[int]]]:
        """For each source line that syncs, how often it does in each of the next steps."""
        has_model = self.device.type == "cuda" or bool(live(torch.nn.Parameter))
        return syncs.by_step(
            step or self.counted_step,
            steps,
            self.device,
            self.checkout.top,
            compiled=compiling.has_compiled(),
            has_model=has_model,
            key=key,
        )

    def memory(self) -> dict[str, int]:
        return memory.peaks(self.device)

    def memory_in_use(self) -> dict[str, int]:
        return memory.in_use(self.device) | {"steps": self.steps_done, "process": os.getpid()}

    def check_items(self) -> Steps[dict[str, Any]]:
        """The fields of the result to correct, if a step no longer has the items that it began with."""
        yield from ()
        return {}

    def summarize(self) -> dict[str, Any]:
        """What is known once the timed steps are done."""
        without_effect = self.applied.warnings() or compiling.unused_compilation()
        return {
            "memory": self.memory(),
            "imported": self.checkout.prove(),
            "warnings": self.compiles.warnings() + without_effect,
        }

    def _between_profiles(self) -> Steps[None]:
        """A script is held inside its optimiser's `record_function`. If that was opened under one profiler
        and closes under the next, torch writes to freed memory."""
        if self.side.script:
            yield from self.counted_step()

    def count_operators(self, steps: int = 1) -> Steps[dict[str, Any]]:
        """One step's counts and each operator's least time. Call it last: profiling slows later steps."""
        counts, times = [], []
        for number in range(steps):
            if number:
                yield from self._between_profiles()
            events = yield from trace.record_training(
                self.counted_step, self.device, prefetch.has_threads(), self._between_profiles
            )
            if events is None:
                return {"counts": {}, "seconds": {}}
            kernels = [event for event in events if event.kind in ("kernel", "copy")]
            counts.append(trace.counts(events, self.device))
            times.append(trace.seconds_by_name(kernels or trace.outermost_operators(events)))
        return {
            "counts": counts[0],
            "seconds": {name: min(t.get(name, 0) for t in times) for name in times[0]},
        }
