"""Data-parallel work as ordinary benchmarks, for the gate and the history. See docs/ddp.md."""

from dataclasses import dataclass, replace
from typing import Any

import stepbench
from stepbench import option
from suites import micropllm
from suites._parts.tokens import sequences_a_step

_CPU_RANKS = 2


@dataclass(frozen=True)
class Ranks:
    ranks: int | None = option(
        None, f"by default one a card, or {_CPU_RANKS} on a CPU", minimum=1, maximum=64
    )
    rank_timeout: float = option(60, "seconds after which a rank counts as hung", minimum=1, workload=False)


@dataclass(frozen=True)
class StepOptions(Ranks, micropllm.Options):
    pass


@dataclass(frozen=True)
class AllReduceOptions(Ranks):
    mebibytes: int = option(412, "of fp32; full is MicroPLLM's gradient", small=32, smoke=1, minimum=1)


def _world(ctx: stepbench.Context[Any]) -> int:
    import torch

    if ctx.device.type != "cuda":
        return ctx.options.ranks or _CPU_RANKS
    cards = torch.cuda.device_count()
    if (ctx.options.ranks or 1) > cards:
        raise stepbench.BadInput(f"-u ranks={ctx.options.ranks}: each needs a card, and torch sees {cards}")
    return ctx.options.ranks or cards


def _no_tuned_step(ctx: stepbench.Context[StepOptions]) -> str | None:
    return micropllm.train.unavailable and micropllm.train.unavailable(replace(ctx, variant="tuned"))


def _train(ctx: stepbench.Context[StepOptions]) -> Any:
    return micropllm.train(replace(ctx, variant="tuned"))


@stepbench.benchmark(unit="tok", options=StepOptions, unavailable=_no_tuned_step)
def step(ctx: stepbench.Context[StepOptions]) -> stepbench.Step:
    """MicroPLLM's tuned step under DistributedDataParallel, each rank with the same amount of work."""
    from stepbench.ddp.team import together

    shares = (sequences_a_step(ctx.options),) * _world(ctx)
    return together(_train, ctx, shares, ctx.options.rank_timeout)


def _sum(ctx: stepbench.Context[AllReduceOptions]) -> stepbench.Step:
    import torch
    import torch.distributed as dist

    generator = torch.Generator(ctx.device).manual_seed(ctx.seed + ctx.rank)
    values = torch.rand(ctx.options.mebibytes << 18, generator=generator, device=ctx.device)
    ends = slice(None, None, len(values) - 1)
    first = values[ends].clone()

    def run() -> object:
        # Summing in place makes the values grow. Those that are reported start afresh, and the time of an
        # addition does not depend on the rest, even once they are infinite.
        values[ends] = first
        dist.all_reduce(values)
        return values[ends]

    return stepbench.Step(run=run, items=values.nbytes)


def _one_rank(ctx: stepbench.Context[AllReduceOptions]) -> str | None:
    if _world(ctx) < 2:
        return "one rank has nothing to exchange; it takes two cards, or --device cpu"
    return None


@stepbench.benchmark(unit="B", options=AllReduceOptions, unavailable=_one_rank)
def all_reduce(ctx: stepbench.Context[AllReduceOptions]) -> stepbench.Step:
    """The sum of one gradient over all ranks, and nothing else."""
    from stepbench.ddp.team import together

    return together(_sum, ctx, (1,) * _world(ctx), ctx.options.rank_timeout)
