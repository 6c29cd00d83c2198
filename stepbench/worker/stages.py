"""Times a step stage by stage: at the marks that it sets, or else by its phases."""

import bisect
import contextlib
import json
import math
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from stepbench.core.diagnosis import COMMUNICATION, COPIES, DATA, REST
from stepbench.worker import phases, trace
from stepbench.worker.session import Session
from stepbench.worker.stepping import Steps
from stepbench.worker.stretch import Length
from stepbench.worker.timer import synchronize

UNMARKED = "(unmarked)"
_PREFIX = "stage: "
_HEAVIEST = 15
_NO_ARITHMETIC = (DATA, "data", COPIES, COMMUNICATION)
_FINEST_GAP = 0.002  # of a step, on its time line


def wait_before(stage: str | None, device: torch.device) -> None:
    if stage == COMMUNICATION and device.type == "cuda":
        torch.cuda.current_stream().synchronize()  # collectives under way on other streams belong to it
    else:
        synchronize(device)


class Marks:
    """`ctx.mark` under the profiler."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.synchronise = False
        self.annotate = False
        self.stage = UNMARKED
        self.first_stage = REST
        self._seconds: dict[str, float] = defaultdict(float)
        self._since = 0.0
        self._annotation: Any = None

    def by_the_step(self, stage: str) -> None:
        self.first_stage = UNMARKED
        self(stage)

    def __call__(self, stage: str | None) -> None:
        if self.synchronise:
            wait_before(stage, self.device)
        now = time.perf_counter()
        self._seconds[self.stage] += now - self._since
        self.stage = self.first_stage if stage is None else str(stage)
        self._since = now
        if self._annotation:
            self._annotation.__exit__(None, None, None)
            self._annotation = None
        if self.annotate and stage is not None:
            self._annotation = torch.profiler.record_function(_PREFIX + self.stage).__enter__()

    def timed(self, session: Session) -> Steps[tuple[dict[str, float], Any]]:
        """One step's seconds by stage, and what it returned."""

        def step() -> Steps[object]:
            self._seconds.clear()
            self.stage = self.first_stage
            self._since = time.perf_counter()
            returned = yield
            self(None)
            return returned

        _, returned = yield from session.advance(step)
        return dict(self._seconds), returned


def set_up(session: Session) -> dict[str, Any]:
    session.marks = Marks(session.device)
    return session.set_up_with_marks(session.marks.by_the_step)


def _marking(session: Session) -> contextlib.AbstractContextManager[None]:
    """For a step that is warm, and so has shown whether it sets marks of its own."""
    if session.marks.first_stage == UNMARKED:
        return contextlib.nullcontext()
    return phases.followed(phases.Marking(session.marks), session.checkout)


def time_stages(
    session: Session, steps: int, synchronise: bool, drain: bool = False
) -> Steps[dict[str, Any]]:
    marks = session.marks

    def work() -> Steps[list[tuple[dict[str, float], Any]]]:
        if drain and math.isinf(session.steps_left):
            yield from session.stretch(Length(1), drain=True)
        taken = []
        for _ in range(int(min(steps, session.steps_left))):
            taken.append((yield from marks.timed(session)))
        return taken

    marks.synchronise = synchronise
    with _marking(session):
        taken = yield from session.without_compiling(work)
    marks.synchronise = False
    timed, outputs = zip(*taken, strict=True)
    names = dict.fromkeys(name for step in timed for name in step)
    return {"seconds": {name: [step.get(name, 0) for step in timed] for name in names}, "outputs": outputs}


def count_syncs(session: Session, steps: int) -> Steps[dict[str, list[int]]]:
    """As the session's, but by the JSON of each stage and source line."""
    marks = session.marks

    def step() -> Steps[object]:
        marks(None)
        return (yield from session.counted_step())

    with _marking(session):
        return (yield from session.count_syncs(steps, lambda site: json.dumps([marks.stage, site]), step))


def _busy_seconds(events: Iterable[trace.Event]) -> float:
    """The length of their union: streams overlap."""
    busy = 0.0
    until = 0.0
    for event in events:
        busy += max(0, event.end - max(event.start, until))
        until = max(until, event.end)
    return busy


def _stages(events: Iterable[trace.Event]) -> list[trace.Event]:
    return [event for event in events if event.kind == "annotation" and event.name.startswith(_PREFIX)]


def _by_stage(stages: Sequence[trace.Event], issued: Iterable[trace.Event]) -> dict[str, list[trace.Event]]:
    starts = [stage.start for stage in stages]
    found = defaultdict(list)
    for event in issued:
        latest = max(bisect.bisect(starts, event.start) - 1, 0)
        found[stages[latest].name.removeprefix(_PREFIX)].append(event)
    return found


def _time_line(stages: Sequence[trace.Event], work: Sequence[trace.Event]) -> dict[str, list[list[float]]]:
    """The spans of each stage on the host and, under the empty name, those in which work was done."""
    start = stages[0].start
    finest = _FINEST_GAP * (stages[-1].end - start)
    named = [(stage.name.removeprefix(_PREFIX), stage) for stage in stages]
    lanes: dict[str, list[list[float]]] = defaultdict(list)
    for name, event in (*named, *(("", event) for event in work)):
        spans = lanes[name]
        if spans and event.start - start - spans[-1][1] < finest:
            spans[-1][1] = max(spans[-1][1], event.end - start)
        else:
            spans.append([event.start - start, event.end - start])
    return lanes


def _for_perfetto(profiler: Any) -> str:
    """As text for the parent to write, since a script's own writes reach no real file."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        return path.read_text(errors="replace")


def trace_step(session: Session) -> Steps[dict[str, Any]]:
    """One step under torch's profiler, with no sync added. Work is counted in the stage that issued it."""
    marks = session.marks

    def step() -> Steps[None]:
        marks.annotate = True
        marks(marks.first_stage)
        yield
        session.steps_done += 1
        marks(None)

    synchronize(session.device)
    with _marking(session):
        events, profiler = yield from trace.record(step, session.device, shapes=True)
    stages = _stages(events)
    busy_seconds = None
    arithmetic_seconds = None
    if session.device.type == "cuda":
        issued = [event for event in events if event.kind == "launch"]
        work = [event for event in events if event.kind in ("kernel", "copy")]
        if work:
            busy_seconds = _busy_seconds(work)
    else:
        issued = trace.outermost_operators(events)
        work = issued
        arithmetic = _by_stage(stages, trace.arithmetic(events))
        computing = (each for stage, each in arithmetic.items() if stage not in _NO_ARITHMETIC)
        arithmetic_seconds = sum(event.seconds for each in computing for event in each)
    calls = Counter(event.name for event in work)
    heaviest = list(trace.seconds_by_name(work).items())[:_HEAVIEST]
    return {
        "counts": trace.counts(events, session.device),
        "issued": {stage: len(each) for stage, each in _by_stage(stages, issued).items()},
        "arithmetic_seconds": arithmetic_seconds,
        "time_line": _time_line(stages, work),
        "trace": _for_perfetto(profiler),
        "gpu_busy_seconds": busy_seconds,
        "heaviest": [{"name": name, "seconds": seconds, "calls": calls[name]} for name, seconds in heaviest],
    }
