"""Draws when gradients travel during a tuned step, from a trace of two NCCL ranks on one card.

Usage: python -m tools.ddp_overlap OUT.svg

The ranks take turns on the card and talk over sockets, so this shows the order of things and not their speed.
"""

import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.multiprocessing

import stepbench
from stepbench.core import options, scratch
from stepbench.ddp import joining
from stepbench.ddp.balance import Share
from stepbench.ddp.replica import Replica
from suites import detector, leire, micropllm

# Leire is last, as it compiles for longest.
BENCHMARKS: dict[str, Any] = {"micropllm": micropllm.train, "detector": detector.train, "leire": leire.train}
RANKS = 2
_LEFT, _WIDTH, _ROW = 90, 620, 70

Spans = list[tuple[float, float]]


class Timeline(NamedTuple):
    model: str
    compute: Spans
    all_reduce: Spans

    @property
    def overlapped(self) -> int:
        """How many kernels ran wholly inside an all-reduce.

        Counting all-reduces would mislead: over sockets the first can outlast the backward pass.
        """
        return sum(
            any(since <= start and end <= until for since, until in self.all_reduce)
            for start, end in self.compute
        )

    def __str__(self) -> str:
        return (
            f"{self.model}: {self.overlapped} of {len(self.compute)} kernels run "
            f"during its {len(self.all_reduce)} all-reduces"
        )


def _trace(model: str, rank: int) -> Timeline:
    benchmark = BENCHMARKS[model]
    chosen = options.resolve(benchmark.options, "full", {})
    card = torch.device("cuda", 0)
    share = Share.of(chosen).samples
    ctx = stepbench.Context(device=card, options=chosen, variant="tuned", rank=rank, shares=(share,) * RANKS)
    replica = Replica(benchmark(ctx), ctx)
    for _ in range(3):
        replica.step()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        replica.step()
        torch.cuda.synchronize()
    found = Timeline(model, [], [])
    for event in trace.events():
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation:
            spans = found.all_reduce if event.name.startswith("nccl") else found.compute
            spans.append((event.time_range.start, event.time_range.end))
    return found


def _row(timeline: Timeline) -> str:
    first = min(start for start, _ in timeline.compute)
    scale = _WIDTH / (max(end for _, end in timeline.compute) - first)
    parts = [f'<text x="10" y="16" font-weight="bold">{timeline}</text>']
    lanes = (("kernels", timeline.compute, "#0072b2", 24), ("all-reduce", timeline.all_reduce, "#d55e00", 42))
    for name, spans, colour, top in lanes:
        # Thousands of kernels fall on the same few pixels.
        pixels = {
            (int((start - first) * scale), max(1, int((end - start) * scale) - 1)) for start, end in spans
        }
        bars = "".join(f"M{_LEFT + left} {top}h{width}v14h-{width}z" for left, width in sorted(pixels))
        parts += [f'<text x="10" y="{top + 11}">{name}</text>', f'<path d="{bars}" fill="{colour}"/>']
    return "\n".join(parts)


def _plot(timelines: list[Timeline]) -> str:
    box = f"0 0 {_LEFT + _WIDTH + 10} {_ROW * len(timelines)}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{box}" style="font: 11px sans-serif">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for number, timeline in enumerate(timelines):
        parts.append(f'<g transform="translate(0 {_ROW * number})">{_row(timeline)}</g>')
    return "\n".join([*parts, "</svg>\n"])


def _rank(rank: int, meeting_file: Path, out: Path) -> None:
    os.environ.update(joining.loopback() | joining.as_own_host(rank))
    joining.join(dist.FileStore(str(meeting_file), RANKS), rank, RANKS, torch.device("cuda", 0), "nccl")
    timelines = []
    for model in BENCHMARKS:
        timelines.append(_trace(model, rank))
        if rank == 0:
            print(timelines[-1])
            out.write_text(_plot(timelines))
    dist.destroy_process_group()


if __name__ == "__main__":
    with scratch.folder() as folder:
        torch.multiprocessing.spawn(_rank, (folder / "store", Path(sys.argv[1])), RANKS)
