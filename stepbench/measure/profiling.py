"""Where a step's time goes, by stage, and what holds it back."""

import dataclasses
import json
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from stepbench.core import files
from stepbench.core.diagnosis import DATA, Diagnosis
from stepbench.core.record import Result
from stepbench.core.side import Side
from stepbench.measure import diagnosing
from stepbench.measure.bound import Bound, Split
from stepbench.measure.catalog import Entry
from stepbench.measure.live import Failed, LiveSide, summarize
from stepbench.measure.roofline import Work, heaviest_work
from stepbench.measure.single import Listener, blank, note_failure, pass_on_log
from stepbench.measure.timing import Schedule, time_sides
from stepbench.process.launcher import start_worker

_STAGES = "stepbench.worker.stages"
_STEPS = 10


@dataclass
class Operator:
    """On a GPU, a kernel or a copy."""

    name: str
    seconds: float
    calls: int


@dataclass
class Profile(Result):
    """`seconds` are those of the whole step, with no sync at its marks."""

    DERIVED: ClassVar[tuple[str, ...]] = (*Result.DERIVED, "bound", "split")

    synchronised: bool = True
    stage_seconds: dict[str, list[float]] = field(default_factory=dict)
    stage_outputs: list[Any] = field(default_factory=list)
    """What the steps of `stage_seconds` returned."""
    stage_syncs: dict[str, dict[str, int]] = field(default_factory=dict)
    stage_issued: dict[str, int] = field(default_factory=dict)
    """Launches on a GPU, operators on a CPU."""
    gpu_busy_seconds: float | None = None
    arithmetic_seconds: float | None = None
    """On a CPU."""
    heaviest: list[Operator] = field(default_factory=list)
    work: list[Work] = field(default_factory=list)
    """The heaviest of the operators whose arithmetic and bytes can be counted."""
    time_line: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    """The profiled step's spans by stage. Under the empty name are those of its kernels or operators."""
    diagnosis: Diagnosis | None = None

    @property
    def on_gpu(self) -> bool:
        return self.device.get("type") == "cuda"

    @property
    def traced_seconds(self) -> float:
        return max((end for spans in self.time_line.values() for _, end in spans), default=0)

    @property
    def split(self) -> Split | None:
        busy = self.gpu_busy_seconds if self.on_gpu else self.arithmetic_seconds
        if busy is None or not (self.diagnosis and self.step_seconds):
            return None
        if not self.on_gpu:  # whose speed may have been another when the step was timed
            busy *= max(self.step_seconds / self.traced_seconds, 1)
        waiting = self.diagnosis.steps.share(DATA) * self.step_seconds
        if "data" in self.stage_seconds:  # the step's own word for it
            waiting = max(waiting, statistics.fmean(self.stage_seconds["data"]))
        return Split.of(self.step_seconds, min(waiting, self.step_seconds), busy, self.on_gpu)

    @property
    def bound(self) -> Bound | None:
        return self.split.bound(self.on_gpu) if self.split else None


def _in_worker(
    side: Side,
    schedule: Schedule,
    found: Profile,
    drive: Callable[[LiveSide], None],
    on_log: Listener | None = None,
) -> None:
    """Set the step up with its marks and let `drive` run it. A failure goes into `found`."""
    live = LiveSide(side, found)
    with start_worker(side, schedule.timeout) as live.worker:
        try:
            found.update(live.call(f"{_STAGES}:set_up"))
            drive(live)
        except Failed as failed:
            note_failure(found, failed.error)
        pass_on_log(live, on_log)


def _time_stages(live: LiveSide, schedule: Schedule, found: Profile) -> None:
    timed = live.call(
        f"{_STAGES}:time_stages", steps=schedule.steps or _STEPS, synchronise=found.synchronised
    )
    found.stage_seconds = timed["seconds"]
    found.stage_outputs = timed["outputs"]


def _trace(live: LiveSide, path: Path | None, found: Profile) -> None:
    traced = live.call(f"{_STAGES}:trace_step")
    if path:
        files.write_text(path, traced["trace"])
    found.counts = traced["counts"]
    found.stage_issued = traced["issued"]
    found.gpu_busy_seconds = traced["gpu_busy_seconds"]
    found.arithmetic_seconds = traced["arithmetic_seconds"]
    found.time_line = {name: list(map(tuple, spans)) for name, spans in traced["time_line"].items()}
    found.heaviest = [Operator(**operator) for operator in traced["heaviest"]]
    try:
        found.work = heaviest_work(json.loads(traced["trace"]), found.on_gpu, found.settings)
    except json.JSONDecodeError as error:  # torch does not escape every name
        found.warnings.append(f"operators' rates are left out, as torch's trace is not valid JSON: {error}")


def _syncs_of_all_stages(found: Profile) -> dict[str, int | float]:
    total: Counter[str] = Counter()
    for sites in found.stage_syncs.values():
        total.update(sites)
    return dict(total.most_common())


def profile(
    side: Side, entry: Entry, schedule: Schedule, synchronise: bool = True, trace: Path | None = None
) -> Profile:
    """A failure comes back in the status. `trace` is where a Perfetto trace goes."""
    found = Profile(**vars(blank(side, entry)), synchronised=synchronise)

    def drive(live: LiveSide) -> None:
        live.note_warm_up(live.call("warm_up", steps=schedule.warmup))
        found.stage_syncs = live.call(f"{_STAGES}:count_syncs")
        time_sides([live], dataclasses.replace(schedule, steps=schedule.steps or _STEPS))
        live.worker.group.resume()
        _time_stages(live, schedule, found)
        summarize([live])
        live.worker.group.resume()
        found.diagnosis = diagnosing.of_steps(live, synchronise=False)
        _trace(live, trace, found)
        found.diagnosis.loader = diagnosing.of_loader(live)
        found.sync_sites = _syncs_of_all_stages(found)

    if found.status == "ok":
        _in_worker(side, schedule, found, drive)
    return found


def stages_only(side: Side, schedule: Schedule, untimed_steps: int, on_log: Listener) -> Profile:
    """Takes no other steps, so that `outputs` and `stage_outputs` are those of every step from the first."""
    found = Profile(side.name)

    def drive(live: LiveSide) -> None:
        for _ in range(untimed_steps):  # one by one, as a warm-up keeps only its first outputs
            found.outputs += live.call("warm_up", steps=0)["outputs"]
        _time_stages(live, schedule, found)

    _in_worker(side, schedule, found, drive, on_log)
    return found
