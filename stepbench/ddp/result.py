"""The record of a data-parallel run, and every figure that follows from it."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, ClassVar

from stepbench.core import record, stats
from stepbench.core.record import Result
from stepbench.ddp.balance import Share, Speed
from stepbench.ddp.job import COUNTS, PER_RANK, RunSettings
from stepbench.measure import conditions

_OUTPUT_STEPS = 5
_PROJECTED_CARDS = (8, 64)
_SOLO_EXCESS = 1.1


@dataclass
class RankResult:
    host: str
    device: dict[str, Any]
    micro_batch: int
    accum: int
    items: int | float
    memory: dict[str, int]
    solo_items: int | float
    solo_seconds: list[float]
    compute_seconds: list[float]
    wait_seconds: list[float]
    free_bytes: int | None = None
    trials: Speed | None = None
    """What `--balance auto` measured."""
    last_micro_batch: int | None = None

    @property
    def share(self) -> Share:
        return Share(self.micro_batch, self.accum, self.last_micro_batch)


@dataclass
class ParallelResult(Result):
    """`seconds`, `items` and `outputs` are those of all ranks together."""

    DERIVED: ClassVar[tuple[str, ...]] = (
        *Result.DERIVED,
        "speed_up",
        "scaling_efficiency",
        "efficiency_without_communication",
        "exposed_share",
        "hours",
        "projections",
        "projection_error",
    )

    weight_spread: float | None = None
    backend: str | None = None
    balance: str | None = None
    share_gpu: bool = False
    bf16_gradients: bool = False
    simulated_speeds: list[float] | None = None
    gradient_bytes: int | None = None
    communication_seconds: list[float] = field(default_factory=list)
    all_reduce_seconds: float | None = None
    """Of the whole gradient, with nothing else running."""
    ranks: list[RankResult] = field(default_factory=list)
    budget: float | None = None
    bandwidth: float | None = None
    """Bytes a second that a card can send, for the projection."""

    def update(self, fields: dict[str, Any]) -> None:
        """The fields come from the ranks' workers as JSON values."""
        super().update(fields)
        if "ranks" in fields:
            self.ranks = record.decode(fields["ranks"], list[RankResult], "the ranks' report")

    def figure_of(self, seconds: list[float]) -> float:
        """One time for these steps, found as this result's is: a ratio must compare like with like."""
        return Result("", seconds=seconds, timing=self.timing).step_seconds or 0

    @property
    def solo_throughputs(self) -> list[float]:
        return [rank.solo_items / self.figure_of(rank.solo_seconds) for rank in self.ranks]

    @property
    def speed_up(self) -> float | None:
        """Over the fastest rank alone."""
        if not self.throughput:
            return None
        return self.throughput / max(self.solo_throughputs)

    @property
    def scaling_efficiency(self) -> float | None:
        if not self.throughput:
            return None
        return self.throughput / sum(self.solo_throughputs)

    @property
    def _seconds_without_communication(self) -> float:
        steps = zip(self.seconds, self.communication_seconds, strict=True)
        return self.figure_of([whole - communication for whole, communication in steps])

    @property
    def efficiency_without_communication(self) -> float | None:
        if not (self.step_seconds and self.items):
            return None
        return self.items / self._seconds_without_communication / sum(self.solo_throughputs)

    @property
    def exposed_share(self) -> float | None:
        """The share of an all-reduce that the backward pass does not hide. Contention can take it past 1."""
        if not (self.step_seconds and self.all_reduce_seconds):
            return None
        return self.figure_of(self.communication_seconds) / self.all_reduce_seconds

    def hours_at(self, throughput: float | None) -> float | None:
        if not (self.budget and throughput):
            return None
        return self.budget / throughput / 3600

    @property
    def hours(self) -> float | None:
        return self.hours_at(self.throughput)

    def _ring_seconds(self, cards: int) -> float:
        assert self.gradient_bytes and self.bandwidth
        return 2 * (cards - 1) / cards * self.gradient_bytes / self.bandwidth

    @property
    def _can_project(self) -> bool:
        """Ranks that take turns on one card say nothing of what more cards would do."""
        is_known = self.step_seconds and self.items and self.gradient_bytes and self.bandwidth
        return bool(is_known) and not self.share_gpu

    @property
    def projection_error(self) -> float | None:
        """How far the projection's step lies from the measured one, at this run's own number of ranks."""
        if not (self._can_project and self.step_seconds and len(self.ranks) > 1):
            return None
        projected = self._seconds_without_communication + self._ring_seconds(len(self.ranks))
        return projected / self.step_seconds - 1

    @property
    def measured_bandwidth(self) -> float | None:
        """The `bandwidth` at which a ring takes as long as this run's all-reduce did alone."""
        if not (self._can_project and self.bandwidth and self.all_reduce_seconds):
            return None
        return self.bandwidth * self._ring_seconds(len(self.ranks)) / self.all_reduce_seconds

    @property
    def projections(self) -> list[dict[str, Any]]:
        """For more cards of the same mix and shares, and a ring all-reduce that overlaps nothing."""
        if not (self._can_project and self.items):
            return []
        found = []
        for cards in _PROJECTED_CARDS:
            exchange = self._ring_seconds(cards)
            seconds = self._seconds_without_communication + exchange
            items = self.items / len(self.ranks) * cards
            found.append(
                {
                    "cards": cards,
                    "items": items,
                    "seconds": seconds,
                    "communication_seconds": exchange,
                    "throughput": items / seconds,
                    "hours": self.hours_at(items / seconds),
                }
            )
        return found


def join(ranks: list[dict[str, Any]], settings: RunSettings, backend: str) -> dict[str, Any]:
    """The fields of a `ParallelResult`, from what each rank measured."""
    steps = list(zip(*(rank["steps"] for rank in ranks), strict=True))
    first = ranks[0]["facts"]
    untimed = 1 + settings.warmup
    items = sum(rank["facts"]["items"] for rank in ranks)
    by_rank = {}
    for name in PER_RANK:
        if first["options"].get(name) is not None:
            by_rank[name] = [rank["facts"]["options"][name] for rank in ranks]
    counts = {name: values for name, values in by_rank.items() if name in COUNTS}
    fields = {name: first[name] for name in ("device", "threads", "precision", "metrics", "imported")} | {
        "items": items,
        "options": first["options"] | by_rank,
        "workload": first["workload"] | counts | {"items": items, "ranks": len(ranks)},
        "setup_seconds": max(rank["facts"]["setup_seconds"] for rank in ranks),
        "outputs": [sum(part["loss"] for part in step) for step in steps[:_OUTPUT_STEPS]],
        "weight_spread": ranks[0]["weight_spread"],
        "gradient_bytes": ranks[0]["gradient_bytes"],
        "backend": backend,
    }
    for rank in ranks:
        if rank["fault"]:
            return fields | {"status": "error", "reason": rank["fault"]}

    # No rank waits for the others between steps, so one's long step may be another's next.
    slowest = max(ranks, key=lambda rank: sum(step["seconds"] for step in rank["steps"][untimed:]))
    seconds = [max(part["seconds"] for part in step) for step in steps[:untimed]]
    seconds += [step["seconds"] for step in slowest["steps"][untimed:]]
    communication = [_communication_seconds(step) for step in steps[untimed:]]
    timed = seconds[untimed:]
    entries = [_rank_result(rank, timed, communication) for rank in ranks]
    doubts = [*_doubts(ranks, settings), *_solo_doubts(entries), *stats.doubts(timed)]
    return fields | {
        "first_step_seconds": seconds[0],
        "warmup_seconds": seconds[1:untimed],
        "seconds": timed,
        "consecutive_steps": len(timed),
        "communication_seconds": communication,
        "all_reduce_seconds": ranks[0].get("all_reduce_seconds"),
        "ranks": record.encode(entries),
        "warnings": list(dict.fromkeys(doubts)),
    }


def _communication_seconds(step: tuple[dict[str, Any], ...]) -> float:
    """The rank that comes to an exchange last waits for nobody, so its time there is communication."""
    exchanges = zip(*(part["exchanges"] for part in step), strict=False)
    return sum(min(seconds_by_rank) for seconds_by_rank in exchanges)


def _rank_result(rank: dict[str, Any], seconds: list[float], communication: list[float]) -> RankResult:
    compute = [step["seconds"] - sum(step["exchanges"]) for step in rank["steps"][-len(seconds) :]]
    steps = zip(seconds, compute, communication, strict=True)
    trials = rank.get("trials")
    return RankResult(
        host=rank["host"],
        device=rank["facts"]["device"] | {"id": rank["device_name"]},
        micro_batch=rank["micro_batch"],
        accum=rank["accum"],
        last_micro_batch=rank.get("last_micro_batch"),
        items=rank["facts"]["items"],
        memory=rank["facts"]["memory"],
        solo_items=rank["solo_items"],
        solo_seconds=rank["solo_seconds"],
        compute_seconds=compute,
        wait_seconds=[max(0, whole - computing - talking) for whole, computing, talking in steps],
        free_bytes=rank.get("free_bytes"),
        trials=Speed(**trials) if trials else None,
    )


def _solo_doubts(ranks: list[RankResult]) -> list[str]:
    """A rate alone that came out too low would flatter the speed-up and the efficiency."""
    return [
        f"rank {number} was slower alone than with the others, so the speed-up and efficiency are too high"
        for number, rank in enumerate(ranks)
        if fmean(rank.solo_seconds) > _SOLO_EXCESS * fmean(rank.compute_seconds)
    ]


def _host_doubts(ranks: list[dict[str, Any]]) -> list[str]:
    """`ranks` are those of one machine."""
    found = []
    cores = len({core for rank in ranks for core in rank["cores"]})
    busy_threads = sum(1 if rank["uuid"] else rank["facts"]["threads"] for rank in ranks)
    if busy_threads > cores:
        found.append(f"{len(ranks)} ranks share {cores} core(s), so they slow each other down")
    clocks = ranks[0]["clocks"]
    share = 0
    # The kernel counts CPU time in hundredths of a second, too coarse for a very short run.
    if clocks["wall"] > 0.5:
        others = clocks["busy"] - sum(rank["clocks"]["own"] for rank in ranks)
        share = min(others / clocks["wall"] / cores, 1)
    processes = max(rank["other_gpu_processes"] for rank in ranks)
    return found + conditions.doubts({"other_cpu_share": share, "other_gpu_processes": processes})


def _have_equal_losses(ranks: list[dict[str, Any]]) -> bool:
    losses = [[step["loss"] / rank["weight"] for step in rank["steps"]] for rank in ranks]
    return all(math.isclose(min(step), max(step), rel_tol=1e-6) for step in zip(*losses, strict=True))


def _has_small_micro_batches(rank: dict[str, Any]) -> bool:
    allowed = rank["share"][0]
    return rank["accum"] > 1 and 2 * rank["micro_batch"] <= allowed


def _doubts(ranks: list[dict[str, Any]], settings: RunSettings) -> list[str]:
    found = [warning for rank in ranks for warning in rank["facts"]["warnings"]]
    hosts = defaultdict(list)
    for rank in ranks:
        hosts[rank["host"]].append(rank)
    for here in hosts.values():
        found += _host_doubts(here)
    cards = [rank["uuid"] for rank in ranks if rank["uuid"]]
    if len(set(cards)) < len(cards):
        found.append("ranks share a card: this shows that the step works, not what more cards would gain")
    if len(ranks) > 1 and _have_equal_losses(ranks):
        found.append(
            "every rank has the same losses, so they seem to read the same data: choose it by ctx.rank"
        )
    if settings.balance == "equal" and any(map(_has_small_micro_batches, ranks)):
        found.append(
            "an equal share divides only into small micro-batches: compare at another --global-batch"
        )
    return found
