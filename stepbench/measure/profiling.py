"""Where a step's time goes, by stage, and what holds it back."""

import dataclasses
import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from stepbench.core import files, stalls
from stepbench.core.diagnosis import DATA, Diagnosis
from stepbench.core.record import Result
from stepbench.core.side import Side
from stepbench.measure import diagnosing, single, sync_rates
from stepbench.measure.bound import Bound, Split
from stepbench.measure.catalog import Entry
from stepbench.measure.live import Failed, LiveSide, summarize
from stepbench.measure.roofline import Work, heaviest_work
from stepbench.measure.single import Listener, blank, note_failure, pass_on_log
from stepbench.measure.timing import Schedule, time_sides
from stepbench.process.launcher import start_worker

_STAGES = "stepbench.worker.stages"
_FEWEST_STEPS, _MOST_STEPS = 10, 220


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
    stage_syncs: dict[str, dict[str, int | float]] = field(default_factory=dict)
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

    def _waiting_in(self, step_seconds: float) -> float:
        """For data, by the samples or by the stages, where `data` is a step's own word for it."""
        assert self.diagnosis
        staged = [statistics.fmean(self.stage_seconds.get(stage, [0])) for stage in (DATA, "data")]
        return max(self.diagnosis.steps.share(DATA) * step_seconds, *staged)

    @property
    def rare_seconds(self) -> float:
        """What stalls that are no wait for data add to the mean. The one traced step says nothing of them."""
        if not (self.diagnosis and self.seconds):
            return 0
        stalled = sum(stalls.stalls(self.seconds)) / len(self.seconds)
        return max(stalled - self._waiting_in(self.diagnosis.steps.seconds), 0)

    @property
    def split(self) -> Split | None:
        """Of an ordinary step."""
        busy = self.gpu_busy_seconds if self.on_gpu else self.arithmetic_seconds
        if busy is None or not (self.diagnosis and self.step_seconds):
            return None
        step = self.step_seconds - self.rare_seconds
        if not self.on_gpu:  # whose speed may have been another when the step was timed
            busy *= max(step / self.traced_seconds, 1)
        return Split.of(step, min(self._waiting_in(step), step), busy, self.on_gpu)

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


def _time_stages(live: LiveSide, found: Profile, steps: int, drain: bool = False) -> None:
    timed = live.call(f"{_STAGES}:time_stages", steps=steps, synchronise=found.synchronised, drain=drain)
    found.stage_seconds = timed["seconds"]
    found.stage_outputs = timed["outputs"]


def _steps_for_stages(found: Profile) -> int:
    """A handful would miss the bursts in which a loader's workers deliver."""
    steps = min(max(len(found.seconds), _FEWEST_STEPS), _MOST_STEPS)
    if found.period and found.period.steps <= steps:
        return steps - steps % found.period.steps
    return steps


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


def _count_syncs(live: LiveSide, found: Profile, steps: int) -> None:
    (rates,) = sync_rates.watch({live: steps}, f"{_STAGES}:count_syncs")
    found.sync_steps = rates.steps
    found.sync_sites = {}
    for key, rate in rates.sites.items():
        stage, site = json.loads(key)
        found.stage_syncs.setdefault(stage, {})[site] = rate
        found.sync_sites[site] = found.sync_sites.get(site, 0) + rate


def _profile(side: Side, entry: Entry, schedule: Schedule, synchronise: bool, trace: Path | None) -> Profile:
    found = Profile(**vars(blank(side, entry)), synchronised=synchronise)

    def drive(live: LiveSide) -> None:
        live.note_warm_up(live.call("warm_up", steps=schedule.warmup))
        _count_syncs(live, found, single.steps_to_watch_for_syncs(live, schedule))
        time_sides([live], schedule)
        live.worker.group.resume()
        drain = live.has_helpers and not schedule.frugal
        _time_stages(live, found, schedule.steps or _steps_for_stages(found), drain)
        summarize([live])
        live.worker.group.resume()
        if not schedule.frugal:
            found.diagnosis = diagnosing.of_steps(live, synchronise=False)
        _trace(live, trace, found)
        if found.diagnosis:
            found.diagnosis.loader = diagnosing.of_loader(live)

    if found.status == "ok":
        _in_worker(side, schedule, found, drive)
    return found


def profile(
    side: Side, entry: Entry, schedule: Schedule, synchronise: bool = True, trace: Path | None = None
) -> Profile:
    """A failure comes back in the status. `trace` is where a Perfetto trace goes."""
    found = _profile(side, entry, schedule, synchronise, trace)
    if not single.is_a_warm_suites_error(side, found, found.failure):
        return found
    few_steps = dataclasses.replace(schedule, steps=schedule.steps or _FEWEST_STEPS, frugal=True)
    again = _profile(side, entry, few_steps, synchronise, trace)
    if again.status == "ok":
        again.warnings.append(f"from a few steps and with no diagnosis, as more steps gave {found.reason}")
    return again


def stages_only(side: Side, schedule: Schedule, untimed_steps: int, on_log: Listener) -> Profile:
    """Takes no other steps, so that `outputs` and `stage_outputs` are those of every step from the first."""
    found = Profile(side.name)

    def drive(live: LiveSide) -> None:
        for _ in range(untimed_steps):  # one by one, as a warm-up keeps only its first outputs
            found.outputs += live.call("warm_up", steps=0)["outputs"]
        _time_stages(live, found, schedule.steps or _FEWEST_STEPS)

    _in_worker(side, schedule, found, drive, on_log)
    return found
