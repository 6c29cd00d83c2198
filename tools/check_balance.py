"""Puts `stepbench ddp --balance` beside the best split that there is, on three ranks of speeds 30:21:15.

Usage: python tools/check_balance.py [--repeats 3]

Each rank's step sleeps for a known time, as a host does that waits for its card. So the ranks need no core
each, and the best split can be worked out and not measured.
"""

import argparse
import itertools
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from stepbench.core import scratch, terminal, units

SPEEDS = (30, 21, 15)
GLOBAL_BATCH, LARGEST = 168, 8
EACH_MICRO_BATCH, EACH_SAMPLE, UPDATE = 0.004, 0.003, 0.005
SUITE = f"""
import dataclasses, time, torch, stepbench

@dataclasses.dataclass(frozen=True)
class Options:
    micro_batch: int = {LARGEST}
    accum: int = 1

@stepbench.benchmark(unit="row", options=Options)
def train(ctx):
    size, accum = ctx.options.micro_batch, ctx.options.accum
    model = torch.nn.Linear(16, 1)
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    rows = torch.randn(size, 16) + ctx.rank

    def accumulate(module, weight):
        time.sleep({EACH_MICRO_BATCH} + {EACH_SAMPLE} * size)
        loss = module(rows).square().mean() * weight
        loss.backward()
        return loss.detach()

    def update():
        time.sleep({UPDATE})
        optimiser.step()
        optimiser.zero_grad()

    def run():
        loss = sum(accumulate(model, 1 / accum) for _ in range(accum))
        update()
        return loss

    return stepbench.Step(run=run, items=size * accum, parallel=stepbench.Parallel(model, accumulate, update))
"""


def _sleep(samples: int, speed: int) -> float:
    """Of a step on that many samples, in the largest equal micro-batches."""
    size = max(size for size in range(1, LARGEST + 1) if samples % size == 0)
    return (samples // size * EACH_MICRO_BATCH + samples * EACH_SAMPLE + UPDATE) * max(SPEEDS) / speed


def best_seconds() -> float:
    firsts = itertools.product(range(1, GLOBAL_BATCH), repeat=len(SPEEDS) - 1)
    splits = [(*first, GLOBAL_BATCH - sum(first)) for first in firsts if sum(first) < GLOBAL_BATCH]
    return min(max(map(_sleep, split, SPEEDS)) for split in splits)


def measure(folder: Path, balance: str) -> dict[str, Any]:
    record = folder / "ddp.json"
    flags = [f"--nproc={len(SPEEDS)}", f"--simulate-speeds={','.join(map(str, SPEEDS))}", "--device=cpu"]
    flags += [f"--balance={balance}", f"--global-batch={GLOBAL_BATCH}", f"--json={record}"]
    command = [sys.executable, "-m", "stepbench", "ddp", "sleeper", f"--project={folder}", *flags]
    subprocess.run(command, check=True, capture_output=True)
    (result,) = json.loads(record.read_text())["benchmarks"]
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    rows = [["the best, sleep alone", "", units.duration(best_seconds()), "", ""]]
    with scratch.folder() as folder:
        (folder / "suites").mkdir()
        (folder / "suites/sleeper.py").write_text(SUITE)
        for balance in ["equal", *["auto"] * args.repeats]:
            result = measure(folder, balance)
            split = " + ".join(f"{rank['accum']} x {rank['micro_batch']}" for rank in result["ranks"])
            shares = (
                f"{result[name]:.1%}" for name in ("scaling_efficiency", "efficiency_without_communication")
            )
            rows.append([balance, split, units.duration(result["mean"]), *shares])
    terminal.table(
        ["balance", "split", "step", "of the rates alone", "communication set apart"], rows, left=2
    )


if __name__ == "__main__":
    main()
