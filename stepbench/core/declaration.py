"""How a suite declares a benchmark. Importing this does not import torch."""

from __future__ import annotations

import importlib.util
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    import torch

OptionsT = TypeVar("OptionsT")


def _no_mark(stage: str) -> None:
    """Outside `stepbench profile` a mark does nothing."""


@dataclass(frozen=True, kw_only=True)
class Context(Generic[OptionsT]):
    """What set-up is told. Python's, NumPy's and torch's generators are already seeded with `seed`."""

    device: torch.device
    options: OptionsT
    size: str = "full"
    variant: str | None = None
    seed: int = 0
    profiling: bool = False
    """True under `stepbench profile`, which cannot see the stages inside a CUDA graph."""
    mark: Callable[[str], None] = _no_mark
    """`mark("forward")` says that the step's stage of that name starts here."""
    rank: int = 0
    shares: tuple[int, ...] = ()
    """Under `stepbench ddp`, how many samples each rank takes a step. Otherwise empty."""


@dataclass(frozen=True)
class Parallel:
    """A step in the parts that `stepbench ddp` needs; see docs/ddp.md."""

    module: torch.nn.Module
    """What DistributedDataParallel wraps."""
    accumulate: Callable[[torch.nn.Module, float], torch.Tensor]
    """Given the wrapper and a weight, runs one micro-batch through the wrapper, calls `backward` on the
    mean loss times the weight, and returns that product. The ranks' gradients are then summed."""
    update: Callable[[], object]
    """Applies the gradients and clears them."""
    ddp_arguments: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    """For DistributedDataParallel, such as `{"find_unused_parameters": True}`."""
    join: Callable[[Callable[[torch.Tensor, bool], None], float], object] | None = field(
        default=None, kw_only=True
    )
    """For a step that sums its own gradients, as one in a CUDA graph must. It is called once, with
    `exchange(bucket, last)` and this rank's share of all items. The step's `run` is then timed, unwrapped."""


@dataclass(frozen=True)
class Step:
    """One unit of work, ready to be timed."""

    run: Callable[[], object]
    """May return a number, a tensor or a checksum string, or a list or dict of them. Return a loss as
    a tensor: the harness reads it after the clock has stopped, so it costs no sync."""
    items: float = 1
    """How many of the benchmark's `unit` one call handles."""
    flops: float | None = field(default=None, kw_only=True)
    """The model's floating-point operations a call, recomputation left out."""
    precision: str = field(default="bf16", kw_only=True)
    """Which of the card's peak rates MFU is taken against: bf16, fp16, tf32, fp32 or fp8."""
    amounts: Mapping[str, float] = field(default_factory=dict, kw_only=True)
    """Other things that a call handles, by unit, such as `{"Mpx": 80}`. Each is reported as a rate."""
    workload: Mapping[str, object] = field(default_factory=dict, kw_only=True)
    """What defines the work besides the options, such as a digest of the data, as JSON values."""
    metrics: Callable[[], Mapping[str, float | str]] | None = field(default=None, kw_only=True)
    """Called after the timed steps, for figures and remarks to report beside the time."""
    close: Callable[[], None] | None = field(default=None, kw_only=True)
    """Called last, to stop helper processes and remove files."""
    parallel: Parallel | None = field(default=None, kw_only=True)
    """Lets the step run under `stepbench ddp`."""


@dataclass(frozen=True)
class Quantity:
    """Returned in place of a `Step` for an exact figure that is no time, such as a size. Lower is better."""

    value: float
    workload: Mapping[str, object] = field(default_factory=dict, kw_only=True)


@dataclass(frozen=True)
class Switch:
    """A speed-up for `stepbench recipe` to measure; see docs/recipe.md."""

    name: str
    on: Mapping[str, object]
    """The option values that turn it on. Switches that set the same option are alternatives."""
    off: Mapping[str, object] = field(default_factory=dict, kw_only=True)
    """The plain step's values, where the options' defaults are not those."""
    needs: Sequence[str] = field(default=(), kw_only=True)
    """Earlier switches without which it cannot work. It is measured on top of them."""
    claim: str = field(default="", kw_only=True)
    note: str = field(default="", kw_only=True)
    unavailable: Callable[[Context[Any]], str | None] | None = field(default=None, kw_only=True)
    """Like the benchmark's own, which is asked too."""
    opt_in: bool = field(default=False, kw_only=True)
    """Measured only when asked for by name."""
    for_memory: bool = field(default=False, kw_only=True)
    """Recommended only under a memory cap."""


SetUp = Callable[[Context[Any]], Step | Quantity]


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    set_up: SetUp
    name: str
    summary: str
    unit: str
    variants: tuple[str, ...]
    options: type | None
    unavailable: Callable[[Context[Any]], str | None] | None
    tolerance: float | None
    warmup: int | None
    switch_above: float | None
    switches: tuple[Switch, ...]

    def __call__(self, ctx: Context[Any]) -> Step | Quantity:
        return self.set_up(ctx)


def benchmark(
    *,
    unit: str = "item",
    name: str | None = None,
    variants: Sequence[str] = (),
    options: type | None = None,
    unavailable: Callable[[Context[Any]], str | None] | None = None,
    tolerance: float | None = None,
    warmup: int | None = None,
    switch_above: float | None = None,
    switches: Sequence[Switch] = (),
) -> Callable[[SetUp], Benchmark]:
    """Declare the decorated set-up function as the benchmark `<suite file>/<name>[/<variant>]`.

    unit: what `Step.items` counts, or the unit of a `Quantity`.
    name: the function's name by default.
    variants: ways of doing the same work. Speed-ups are against the first.
    options: a dataclass whose fields are set with `-u`; see `option`. Set-up gets it as `ctx.options`.
    unavailable: a quick check that returns why the benchmark cannot run here, or None.
    tolerance: the relative difference up to which two runs' outputs count as the same.
    warmup: how many untimed steps follow the first one.
    switch_above: recommend the fastest variant only if it beats the first by more than this factor.
    switches: the speed-ups that `stepbench recipe` measures.
    """
    if isinstance(variants, str) or len(set(variants)) != len(variants):
        raise TypeError(f"variants must be a list of distinct names, not {variants!r}")
    name_parts = list(variants)
    if name is not None:
        name_parts.append(name)
    for part in name_parts:
        if not part or set(part) & set("/*?[] "):
            raise ValueError(f"{part!r} cannot be part of a benchmark's name")

    def declare(set_up: SetUp) -> Benchmark:
        return Benchmark(
            set_up=set_up,
            name=name or set_up.__name__,
            summary=(inspect.getdoc(set_up) or "").partition("\n")[0],
            unit=unit,
            variants=tuple(variants),
            options=options,
            unavailable=unavailable,
            tolerance=tolerance,
            warmup=warmup,
            switch_above=switch_above,
            switches=tuple(switches),
        )

    return declare


def missing(module: str, package: str | None = None) -> str | None:
    """For `unavailable`: how to get `module` if it is not installed, else None."""
    if importlib.util.find_spec(module) is not None:
        return None
    return f"{module} is not installed (pip install {package or module})"
