"""Trains each model's plain and fast variant on real data from two seeds, and compares their losses.

Writes each model's losses to MODEL.json, and draws all that are in the folder as curves.svg. Exits with 1 if,
for either seed, the variants lie further apart than the plain variant's two seeds do, and with 3 if its loss
fell by less than that.
"""

import argparse
import gc
import json
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import stepbench
from stepbench.core import options
from suites import detector, leire, micropllm
from suites._parts.detector import steps as detector_steps
from suites._parts.detector.data import open_data

BENCHMARKS: dict[str, Any] = {"micropllm": micropllm.train, "leire": leire.train, "detector": detector.train}
VARIANTS = {
    "micropllm": ("reference", "tuned"),
    "leire": ("gather", "tuned"),
    "detector": ("reference", "tuned"),
}
SEEDS = (0, 1)
WINDOWS = 20
PANEL_HEIGHT = 270
FONT = "font: 11px sans-serif"

Losses = list[list[float]]
"""For each seed, the loss of each step."""


@dataclass(frozen=True)
class Curves:
    model: str
    plain: Losses
    fast: Losses
    setting: str = ""

    @property
    def gap(self) -> float:
        """Between the variants, at the seed where it is larger."""
        return float(np.max([_distance(*pair) for pair in zip(self.fast, self.plain, strict=True)]))

    @property
    def spread(self) -> float:
        return _distance(self.plain[1], self.plain[0])

    @property
    def agree(self) -> bool:
        return self.gap <= self.spread  # false if a loss is NaN

    @property
    def learnt(self) -> bool:
        """Unless the loss falls by more than the spread, a variant that learns nothing would agree too."""
        smoothed = [_smoothed(losses) for losses in self.plain]
        return all(1 - line.mean() / line[0] > self.spread for line in smoothed)

    def __str__(self) -> str:
        verdict = "the same"
        if not self.agree:
            verdict = "DIFFERENT"
        elif not self.learnt:
            verdict = "inconclusive, too little learnt"
        return f"{self.model}: {verdict} (variants {self.gap:.4%} apart, seeds {self.spread:.4%})"


def _smoothed(losses: list[float]) -> NDArray[np.float64]:
    """Means over windows, as single steps differ between seeds mostly by their batches."""
    return np.array([window.mean() for window in np.array_split(losses, WINDOWS)])


def _distance(losses: list[float], base: list[float]) -> float:
    return float(np.abs(_smoothed(losses) / _smoothed(base) - 1).mean())


def _repeat(step: Callable[[], Any], count: int) -> list[float]:
    return torch.stack([step() for _ in range(count)]).tolist()


def _train(model: str, variant: str, seed: int, args: argparse.Namespace) -> list[float]:
    benchmark = BENCHMARKS[model]
    given = {"tokens": args.tokens, "images": args.images, "annotations": args.annotations, "feed": "tuned"}
    given |= args.options
    if model == "leire":
        given["compile_on_cpu"] = "true"
    chosen = options.resolve(benchmark.options, args.size, given)
    ctx = stepbench.Context(device=args.device, options=chosen, size=args.size, variant=variant, seed=seed)
    lack = benchmark.unavailable and benchmark.unavailable(ctx)
    if lack:
        raise stepbench.BadInput(f"{model}/train/{variant}: {lack}")
    # The last run's memory may be held in reference cycles.
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(seed)
    if model != "detector":
        step = benchmark(ctx)
        losses = _repeat(step.run, args.steps)
        remarks = step.metrics()
    else:
        # The detector's benchmark takes several steps in a call, and returns only the last loss.
        source = open_data(ctx)
        try:
            trainer = detector_steps.build(ctx, source)
            losses = _repeat(lambda: trainer.train_on(next(source.batches)), args.steps)
            remarks = trainer.metrics()
        finally:
            source.close()
    smoothed = _smoothed(losses)
    print(
        f"{model}/{variant}, seed {seed}: {smoothed[0]:.4f} to {smoothed[-1]:.4f} {remarks}", file=sys.stderr
    )
    return losses


def _setting(args: argparse.Namespace) -> str:
    device = "a CPU"
    if args.device.type == "cuda":
        device = torch.cuda.get_device_name(args.device)
    changes = "".join(f", {name}={value}" for name, value in args.options.items())
    return f"size {args.size}{changes} on {device}, torch {torch.__version__}"


def _train_all(args: argparse.Namespace) -> Iterator[Curves]:
    runs = [(model, name, seed, args) for model in args.models for name in VARIANTS[model] for seed in SEEDS]
    with ProcessPoolExecutor(len(runs), multiprocessing.get_context("spawn")) as pool:
        each: Any = pool.map if args.together else map
        losses = each(_train, *zip(*runs, strict=True))
        for model in args.models:
            plain, fast = ([next(losses) for _ in SEEDS] for _ in VARIANTS[model])
            yield Curves(model, plain, fast, _setting(args))


def _panel(curves: Curves) -> str:
    """Each seed has a colour. The plain variant is a wide pale line, and the fast one a thin line on top."""
    left, right, top, bottom = 70, 620, 50, 220
    steps = len(curves.plain[0])
    lines = np.array([[_smoothed(losses) for losses in variant] for variant in (curves.plain, curves.fast)])
    low, high = np.nanmin(lines), np.nanmax(lines)
    across = left + (right - left) * (np.arange(WINDOWS) + 0.5) / WINDOWS
    plain, fast = VARIANTS[curves.model]
    parts = [
        f'<text x="{left}" y="20" font-weight="bold">{escape(str(curves))}</text>',
        f'<text x="{left}" y="38">wide: {plain}, thin: {fast}; a colour for each seed</text>',
        f'<text x="{left}" y="{bottom + 32}">{escape(curves.setting)}</text>',
        f'<path d="M{left} {top}V{bottom}H{right}" fill="none" stroke="grey"/>',
        f'<text x="{left - 6}" y="{top + 8}" text-anchor="end">loss {high:.2f}</text>',
        f'<text x="{left - 6}" y="{bottom}" text-anchor="end">{low:.2f}</text>',
        f'<text x="{left}" y="{bottom + 16}">0</text>',
        f'<text x="{right}" y="{bottom + 16}" text-anchor="end">{steps:,} steps</text>',
    ]
    for variant, style in zip(lines, ('stroke-width="6" opacity="0.3"', 'stroke-width="1.5"'), strict=True):
        for line, colour in zip(variant, ("#0072b2", "#d55e00"), strict=True):
            down = np.interp(line, [low, high], [bottom, top])
            points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(across, down, strict=True))
            parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" {style}/>')
    return "\n".join(parts)


def _plot(results: list[Curves]) -> str:
    height = PANEL_HEIGHT * len(results)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 {height}" style="{FONT}">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for row, curves in enumerate(results):
        parts.append(f'<g transform="translate(0 {PANEL_HEIGHT * row})">{_panel(curves)}</g>')
    return "\n".join([*parts, "</svg>\n"])


def save(curves: Curves, folder: Path) -> None:
    """Models may come from different runs, as each needs other options and takes minutes."""
    (folder / f"{curves.model}.json").write_text(json.dumps(asdict(curves)))
    paths = [folder / f"{model}.json" for model in BENCHMARKS]
    results = [Curves(**json.loads(path.read_text())) for path in paths if path.exists()]
    (folder / "curves.svg").write_text(_plot(results))


def _arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder to write to")
    parser.add_argument("--tokens", required=True, help="a token file or a folder of them")
    parser.add_argument("--images", required=True, help="a COCO set's folder")
    parser.add_argument("--annotations", required=True, help="its JSON file")
    parser.add_argument("--models", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--size", choices=["full", "small", "smoke"], default="full")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("-u", dest="options", action="append", default=[], metavar="OPTION=VALUE")
    parser.add_argument("--together", action="store_true", help="run all at once, in a process each")
    args = parser.parse_args(argv)
    args.options = dict(option.partition("=")[::2] for option in args.options)
    if args.steps < WINDOWS:
        parser.error(f"--steps must be at least {WINDOWS}")
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device: try --device cpu --size smoke")
    for path in (args.tokens, args.images, args.annotations):
        if not Path(path).exists():
            parser.error(f"{path}: no such file or folder")
    return args


def main(argv: list[str]) -> int:
    args = _arguments(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    results = []
    try:
        for curves in _train_all(args):
            results.append(curves)
            print(curves, flush=True)
            save(curves, args.out)  # after each model, so that an interrupted run leaves what it has
    except (stepbench.BadInput, stepbench.StepError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    if not all(curves.agree for curves in results):
        return 1
    if not all(curves.learnt for curves in results):
        return 3
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
