"""Puts `stepbench ddp --balance` beside the best split that there is, on three ranks of speeds 30:21:15.

Usage: python tools/check_balance.py [--repeats 3]

Each rank's step sleeps for a known time, as a host does that waits for its card. So the ranks need no core
each, and the best split can be worked out and not measured.
"""

import argparse
import itertools
import json
import math
import subprocess
import sys
from pathlib import Path
from typing import Any

from stepbench.core import scratch, terminal, units

SPEEDS = (30, 21, 15)
GLOBAL_BATCH, LARGEST = 168, 8
EACH_MICRO_BATCH, EACH_SAMPLE, UPDATE = 0.004, 0.003, 0.005
SUITE = f"""
import dataclasses, itertools, time, torch, stepbench

@dataclasses.dataclass(frozen=True)
class Options:
    micro_batch: int = {LARGEST}
    accum: int = 1
    last_micro_batch: int | None = None

@stepbench.benchmark(unit="row", options=Options)
def train(ctx):
    o = ctx.options
    sizes = [o.micro_batch] * (o.accum - 1) + [o.last_micro_batch or o.micro_batch]
    model = torch.nn.Linear(16, 1)
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    batches = itertools.cycle([torch.randn(size, 16) + ctx.rank for size in sizes])

    def accumulate(module, weight):
        rows = next(batches)
        time.sleep({EACH_MICRO_BATCH} + {EACH_SAMPLE} * len(rows))
        loss = module(rows).square().mean() * weight
        loss.backward()
        return loss.detach()

    def update():
        time.sleep({UPDATE})
        optimiser.step()
        optimiser.zero_grad()

    def run():
        loss = sum(accumulate(model, size / sum(sizes)) for size in sizes)
        update()
        return loss

    return stepbench.Step(run=run, items=sum(sizes), parallel=stepbench.Parallel(model, accumulate, update))
"""


def _sleep(samples: int, speed: int, short_last: bool) -> float:
    """Of a step on that many samples, in the fewest micro-batches."""
    count = math.ceil(samples / LARGEST)
    while not short_last and samples % count:
        count += 1
    return (count * EACH_MICRO_BATCH + samples * EACH_SAMPLE + UPDATE) * max(SPEEDS) / speed


def best_seconds(short_last: bool) -> float:
    firsts = itertools.product(range(1, GLOBAL_BATCH), repeat=len(SPEEDS) - 1)
    splits = [(*first, GLOBAL_BATCH - sum(first)) for first in firsts if sum(first) < GLOBAL_BATCH]
    return min(max(map(_sleep, split, SPEEDS, itertools.repeat(short_last))) for split in splits)


def measure(folder: Path, balance: str) -> dict[str, Any]:
    record = folder / "ddp.json"
    flags = [f"--nproc={len(SPEEDS)}", f"--simulate-speeds={','.join(map(str, SPEEDS))}", "--device=cpu"]
    flags += ["--balance", *balance.split(), f"--global-batch={GLOBAL_BATCH}", f"--json={record}"]
    command = [sys.executable, "-m", "stepbench", "ddp", "sleeper", f"--project={folder}", *flags]
    subprocess.run(command, check=True, capture_output=True)
    (result,) = json.loads(record.read_text())["benchmarks"]
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    rows = [
        ["the best, sleep alone", "", units.duration(best_seconds(short_last=False)), "", ""],
        ["the same with a short last", "", units.duration(best_seconds(short_last=True)), "", ""],
    ]
    with scratch.folder() as folder:
        (folder / "suites").mkdir()
        (folder / "suites/sleeper.py").write_text(SUITE)
        for balance in ["equal", *["auto", "auto --short-last"] * args.repeats]:
            result = measure(folder, balance)
            split = ", ".join(str(rank["items"]) for rank in result["ranks"])
            shares = (
                f"{result[name]:.1%}" for name in ("scaling_efficiency", "efficiency_without_communication")
            )
            rows.append([balance, split, units.duration(result["mean"]), *shares])
    terminal.table(
        ["balance", "split", "step", "of the rates alone", "communication set apart"], rows, left=2
    )


if __name__ == "__main__":
    main()
