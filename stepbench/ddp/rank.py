"""What one rank's worker does: choose the split, run alone, run with the others, check the weights."""

import contextlib
import dataclasses
import gc
import math
import os
import socket
import statistics
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from stepbench.core import options
from stepbench.core.declaration import Context
from stepbench.ddp import balance, joining, probe, result
from stepbench.ddp.balance import Share, Speed
from stepbench.ddp.job import ACCUM, LAST_MICRO_BATCH, MICRO_BATCH, PER_RANK, RunSettings
from stepbench.ddp.link import Link, Meeting
from stepbench.ddp.replica import Brake, Replica, gradient_bytes, parts
from stepbench.errors import BadInput
from stepbench.host import cpu, gpu
from stepbench.host.memory import available_bytes
from stepbench.worker import suites
from stepbench.worker.calls import describe
from stepbench.worker.stepping import drive
from stepbench.worker.stretch import Length
from stepbench.worker.suite_session import SuiteSession

_SOLO_STEPS = 10
_LEAD_IN = 2
_PROBE_WARMUP = 2
_PROBE_STEPS = 5
_PROBE_SECONDS = 0.7
_USABLE_MEMORY = 0.9  # the rest is for the communicator, and for fragmentation


def run(session: SuiteSession, rank: int, meeting: list[Any], settings: dict[str, Any]) -> dict[str, Any]:
    """The fields of the run's result, the same on every rank."""
    return _Rank(session, Link(Meeting(*meeting), rank), RunSettings(**settings)).run()


class _Rank:
    def __init__(self, session: SuiteSession, link: Link, settings: RunSettings) -> None:
        self.session = session
        self.settings = settings
        self.link = link
        self.device = session.device
        self.rank = self.link.rank
        self.brake = Brake(settings.slowdown(self.rank), self.device)
        name = session.side.name
        self.options = session.context(*suites.declared(name.partition("/")[0])[name]).options
        self.size_option = next((name for name in MICRO_BATCH if hasattr(self.options, name)), None)
        self.accumulates = hasattr(self.options, ACCUM)

    def run(self) -> dict[str, Any]:
        places = self._meet()
        mine = places[self.rank]
        on_host = [rank for rank, place in enumerate(places) if place["host"] == mine["host"]]
        on_device = [rank for rank in on_host if places[rank]["uuid"] == mine["uuid"]]
        backend = self._backend(places)

        shares, measured = self._split([Share(*place["share"]) for place in places], on_device)
        solo = self._alone(shares[self.rank], on_host)
        together = self._together(shares, backend, len(on_device))
        ranks = self.link.gather(mine | shares[self.rank]._asdict() | measured | solo | together)
        self.link.begin("finishing", slow=True)
        dist.destroy_process_group()
        return result.join(ranks, self.settings, backend)

    def _backend(self, places: list[dict[str, Any]]) -> str:
        if self.settings.share_gpu:
            os.environ.update(joining.as_own_host(self.rank))
            if len({place["host"] for place in places}) == 1:
                joining.prefer_loopback()
            return "nccl"
        shared = len({(place["host"], place["uuid"]) for place in places}) < len(places)
        backend = self.settings.backend or joining.default_backend(self.device, shared)
        if backend == "nccl" and shared:
            raise BadInput("--backend nccl: NCCL needs a card for each rank, or --share-gpu")
        return backend

    def _meet(self) -> list[dict[str, Any]]:
        """Where each rank is, and what it was given."""
        side = self.session.side
        uuid = None
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            uuid = f"GPU-{torch.cuda.get_device_properties(self.device).uuid}"
        asked = {"NAME": side.name, "size": side.size, "device": self.device.type, "seed": side.seed}
        asked |= dataclasses.asdict(self.settings) | options.values(self.options, workload_only=True)
        everyone = self.link.gather({key: value for key, value in asked.items() if key not in PER_RANK})
        for rank, theirs in enumerate(everyone):
            for key, value in everyone[0].items():
                if theirs.get(key) != value:
                    raise BadInput(
                        f"the nodes disagree on {key}: rank 0 has {value}, rank {rank} has {theirs.get(key)}"
                    )
        place = {"host": socket.gethostname(), "cores": cpu.cores(), "uuid": uuid}
        return self.link.gather(place | {"device_name": str(self.device), "share": Share.of(self.options)})

    def _set_up(self, share: Share, rank: int = 0, shares: tuple[int, ...] = ()) -> dict[str, Any]:
        self.link.begin("setting up", slow=True)
        self._release()
        changes = share._asdict() | {self.size_option or "": share.micro_batch}
        changes = {name: value for name, value in changes.items() if hasattr(self.options, name)}

        def adapt(ctx: Context[Any]) -> Context[Any]:
            chosen = ctx.options
            if changes:
                chosen = dataclasses.replace(chosen, **changes)
            return dataclasses.replace(ctx, options=chosen, rank=rank, shares=shares)

        return self.session.set_up(adapt)

    def _release(self) -> None:
        self.session.close()
        # Or each new copy of a compiled model would count towards the limit on recompiles.
        torch.compiler.reset()
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.device)

    def _split(self, given: list[Share], on_device: list[int]) -> tuple[list[Share], dict[str, Any]]:
        """Each rank's share, and what was measured on this one to choose it."""
        if self.settings.balance is None:
            return given, {}
        if not (self.size_option or self.accumulates):
            raise BadInput("--balance needs a benchmark with the option micro_batch, batch_size or accum")
        short_last = self.settings.short_last
        can_shorten = self.size_option and self.accumulates and hasattr(self.options, LAST_MICRO_BATCH)
        if short_last and not can_shorten:
            raise BadInput(
                "--short-last needs a benchmark with the options micro_batch, accum and last_micro_batch"
            )
        total = self.settings.global_batch or sum(share.samples for share in given)
        if self.settings.balance == "equal":
            limits = [share.micro_batch for share in given]
            return balance.equal(total, limits, self.accumulates, short_last=short_last), {}

        largest = given[self.rank].micro_batch
        if not self.accumulates:  # then only a larger micro-batch can give a fast rank more to do
            largest = 2 * math.ceil(total / len(given))
        free, held = self._memory()
        room = held + _USABLE_MEMORY * free / len(on_device)
        with self.link.turn(on_device):
            speed = probe.probe(self._attempt, min(largest, total - len(given) + 1), room)
            self._release()
        # Those trials are short, and a rank that is misjudged by 5% holds up all the others.
        share = self._fastest(total, speed)[self.rank]
        self._set_up(share)
        with self.link.turn(on_device):
            speed = speed.corrected(share, self._whole_step_seconds())
        measured = {"free_bytes": free // len(on_device), "trials": dataclasses.asdict(speed)}
        return self._fastest(total, speed), measured

    def _fastest(self, total: int, own: Speed) -> list[Share]:
        speeds = [Speed(**fields) for fields in self.link.gather(dataclasses.asdict(own))]
        return balance.fastest(total, speeds, self.accumulates, short_last=self.settings.short_last)

    def _whole_step_seconds(self) -> float:
        def step(slow: bool = False) -> object:
            self.link.begin("trying its share", slow=slow)
            return self.brake.run(self.session.step.run)

        for _ in range(_PROBE_WARMUP):
            self._advance(lambda: step(slow=True))
        return statistics.fmean(self._stretch(step, _PROBE_STEPS))

    def _memory(self) -> tuple[int, int]:
        """The bytes that are free on the device, and those of a trial's peak that are taken already."""
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[0], 0
        return available_bytes(), psutil.Process().memory_info().rss

    def _attempt(self, size: int) -> probe.MicroBatchCost | None:
        try:
            return self._cost(size)
        except (RuntimeError, MemoryError) as error:
            if describe(error)[0] != "memory":
                raise
            return None

    def _cost(self, size: int) -> probe.MicroBatchCost:
        # Memory peaks in a second micro-batch, when the first one's gradients exist.
        share = Share(size, 2 if self.accumulates else 1)
        self._set_up(share, shares=(share.samples,))
        step = parts(self.session.step)

        def passes() -> object:
            return [step.accumulate(step.module, 1 / share.accum) for _ in range(share.accum)]

        def one(slow: bool) -> tuple[float, float]:
            self.link.begin(f"trying a micro-batch of {size}", slow=slow)
            if step.join:  # whose parts would run without its graph, and far slower
                return self._advance(lambda: self.brake.run(self.session.step.run)) / share.accum, 0
            passes_seconds = self._advance(lambda: self.brake.run(passes))
            update_seconds = self._advance(lambda: self.brake.run(step.update))
            return passes_seconds / share.accum, update_seconds

        for _ in range(_PROBE_WARMUP):
            one(slow=True)
        until = time.monotonic() + _PROBE_SECONDS
        samples = [one(slow=False) for _ in range(_PROBE_STEPS)]
        while time.monotonic() < until and len(samples) < 10 * _PROBE_STEPS:
            samples.append(one(slow=False))
        seconds, update_seconds = map(statistics.median, zip(*samples, strict=True))
        # DistributedDataParallel keeps a copy of the gradients, and two while it rearranges its buckets.
        peak = max(self.session.memory().values()) + 2 * gradient_bytes(step.module)
        return probe.MicroBatchCost(seconds, update_seconds, peak)

    def _alone(self, share: Share, on_host: list[int]) -> dict[str, Any]:
        """The benchmark's plain step on this rank's share, timed while the machine's other ranks rest."""
        items = self._set_up(share)["items"]
        parts(self.session.step)  # fail now if it could only ever run alone

        def step(slow: bool = False) -> object:
            self.link.begin("running alone", slow=slow)
            return self.brake.run(self.session.step.run)

        self._advance(lambda: step(slow=True))
        with self.link.turn(on_host):
            for _ in range(self.settings.warmup):
                self._advance(step)
            seconds = self._stretch(step, min(self.settings.steps, _SOLO_STEPS))
        return {"solo_items": items, "solo_seconds": seconds}

    def _advance(self, run: Callable[[], object]) -> float:
        seconds, _ = drive(self.session.advance(), run)
        return seconds

    def _stretch(self, run: Callable[[], object], steps: int) -> list[float]:
        """Every rank takes the same number of steps, so the lead-in cannot adapt to a loader."""
        lead_in = _LEAD_IN if self.device.type == "cuda" else 0
        return drive(self.session.stretch(Length(steps, lead_in=lead_in)), run)["seconds"]

    def _train(self, replica: Replica) -> tuple[list[dict[str, Any]], dict[str, float]]:
        """Each step's seconds, loss and exchanges, and what `_clocks` counted during the timed ones."""
        taken: list[tuple[Tensor, list[Any]]] = []

        def step() -> Tensor:
            self.link.begin(f"in step {len(taken) + 1}", slow=not taken)
            loss = replica.step()
            taken.append((loss, replica.stamps))
            return loss

        dist.barrier()
        seconds = [self._advance(step) for _ in range(1 + self.settings.warmup)]
        gc.collect()
        before = _clocks()
        dist.barrier()
        timed = self._stretch(step, self.settings.steps)
        clocks = {name: now - before[name] for name, now in _clocks().items()}
        del taken[len(seconds) : -len(timed)]  # the lead-in
        steps = [
            {"seconds": step_seconds, "loss": loss.item(), "exchanges": replica.exchange_seconds(stamps)}
            for step_seconds, (loss, stamps) in zip(seconds + timed, taken, strict=True)
        ]
        return steps, clocks

    def _together(self, shares: list[Share], backend: str, contexts: int) -> dict[str, Any]:
        self.link.begin("joining the other ranks", slow=True)
        store = dist.PrefixStore("group", self.link.meeting.connect())
        joining.join(store, self.rank, self.link.world, self.device, backend)
        facts = self._set_up(shares[self.rank], self.rank, tuple(share.samples for share in shares))
        slowdown = self.settings.slowdown(self.rank)
        replica = Replica(
            self.session.step, self.session.ctx, slowdown, bf16_gradients=self.settings.bf16_gradients
        )
        steps, clocks = self._train(replica)
        card = None
        if self.device.type == "cuda":
            card = gpu.state(facts["device"].get("uuid", ""), contexts=contexts)
        summary = self.session.summarize()
        self.link.begin("comparing the weights", slow=True)
        spread, fault = replica.check()
        self.link.begin("timing an all-reduce alone", slow=True)
        return {
            "all_reduce_seconds": replica.time_all_reduce(),
            "facts": facts | summary,
            "steps": steps,
            "weight": replica.share,
            "gradient_bytes": replica.sent_bytes,
            "clocks": clocks,
            "other_gpu_processes": card["other_processes"] if card else 0,
            "weight_spread": spread,
            "fault": fault,
        }


def _clocks() -> dict[str, float]:
    """Seconds by the wall, of this rank's processes, and of all programs on its cores."""
    own = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            own += sum(process.cpu_times()[:4])
    return {"wall": time.monotonic(), "own": own, "busy": cpu.busy_seconds()}
