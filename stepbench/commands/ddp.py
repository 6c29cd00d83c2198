"""`stepbench ddp`: measure one benchmark under DistributedDataParallel."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Callable
from typing import Any

from stepbench.commands import _flags
from stepbench.commands._saving import Saving
from stepbench.core import record
from stepbench.core.terminal import printable
from stepbench.ddp.job import Job, RunSettings, check_lists, choose_cards, options_of
from stepbench.ddp.result import ParallelResult
from stepbench.errors import BadInput, Exit
from stepbench.host import cpu
from stepbench.measure import catalog, environment
from stepbench.process.group import die_with_parent
from stepbench.report import ddp_views

_TOKEN_BUDGET = 2.8e9
_CPU_RANKS = 2
_SHARING_RANKS = 2


def _list_of(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [parse(part) for part in text.split(",")]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    whole = _flags.at_least(1)
    seconds = _flags.at_least(1, float)
    positive = _flags.at_least(0.001, float)
    add(
        "name",
        metavar="NAME",
        help="one benchmark; its micro_batch, batch_size and accum take a value a rank",
    )
    add("--nproc", type=whole, metavar="N", help=f"ranks (default: one a card, or {_CPU_RANKS} on a CPU)")
    add("--gpu", type=_list_of(_flags.at_least(0)), metavar="LIST", help="each rank's card, such as 0,2,3")
    add("--backend", choices=("nccl", "gloo"), help="default: nccl where each rank has a card of its own")
    add(
        "--share-gpu",
        action="store_true",
        help="put all ranks on one card over NCCL: a test of correctness, and no measure of scaling",
    )
    add("--bf16-gradients", action="store_true", help="send fp32 gradients as bf16, which halves the traffic")
    add("--balance", choices=("auto", "equal"), help="split the global batch by measured speed, or equally")
    add("--global-batch", type=whole, metavar="N", help="sequences or images a step, for --balance to split")
    add(
        "--short-last",
        action="store_true",
        help="let --balance make a rank's last micro-batch shorter than its others, which splits more finely",
    )
    add("--simulate-speeds", type=_list_of(positive), metavar="LIST", help="slow the ranks to these ratios")
    add(
        "--steps",
        type=whole,
        default=RunSettings.steps,
        metavar="N",
        help="timed steps (default: %(default)s)",
    )
    add(
        "--warmup",
        type=whole,
        default=RunSettings.warmup,
        metavar="N",
        help="untimed steps after the first (default: %(default)s)",
    )
    add("--budget", type=positive, metavar="N", help="items to give the hours for (default: 2.8e9 tokens)")
    add(
        "--bandwidth",
        type=positive,
        default=10,
        metavar="GB/S",
        help="for the projection (default: %(default)s)",
    )
    add(
        "--timeout",
        type=seconds,
        default=Job.timeout,
        metavar="SECONDS",
        help="the longest that a step may take (default: %(default)s)",
    )
    add(
        "--setup-timeout",
        type=seconds,
        default=Job.setup_timeout,
        metavar="SECONDS",
        help="the same for a set-up or a first step (default: %(default)s)",
    )
    _flags.add_side(parser)
    _flags.add_outputs(parser)
    add("-v", "--verbose", action="store_true", help="show a failed rank's traceback or last output")


def _shared_card(args: argparse.Namespace, device: str) -> str:
    if device == "cpu":
        raise BadInput("--share-gpu needs a GPU; on a CPU, ranks share the machine without it")
    if args.backend == "gloo":
        raise BadInput("--share-gpu is for NCCL; gloo ranks share a card with --gpu 0,0")
    if args.gpu:
        raise BadInput(
            "--share-gpu takes its card from --device cuda:N and its ranks from --nproc, not --gpu"
        )
    return device if ":" in device else "cuda:0"


def _devices(args: argparse.Namespace, device: str, ranks: int | None) -> list[str]:
    if args.share_gpu:
        return [_shared_card(args, device)] * (ranks or _SHARING_RANKS)
    if device == "cpu" and args.device and args.gpu:
        raise BadInput("--gpu and --device cpu contradict each other")
    if device == "cpu" and not args.gpu:
        if args.backend == "nccl":
            raise BadInput("--backend nccl needs GPUs")
        return [device] * (ranks or _CPU_RANKS)
    if ":" in device:
        if args.gpu or (ranks or 1) > 1:
            raise BadInput(f"--device {device} names one card: choose the ranks' cards with --gpu alone")
        return [device]
    import torch  # counting the cards does not initialise CUDA

    cards = torch.cuda.device_count()
    return choose_cards(ranks or len(args.gpu or range(cards)), args.gpu, cards)


def _prepare(args: argparse.Namespace, ranks: int | None, world: int | None) -> tuple[Job, ParallelResult]:
    """`ranks` are those of this node and `world` those of all nodes, as far as they are settled."""
    settings = RunSettings(
        steps=args.steps,
        warmup=args.warmup,
        backend=args.backend,
        share_gpu=args.share_gpu,
        bf16_gradients=args.bf16_gradients,
        balance=args.balance,
        global_batch=args.global_batch,
        short_last=args.short_last,
        simulated_speeds=args.simulate_speeds,
    )
    template = _flags.side(args)
    if world:
        check_lists(template.options, settings, world)
    chosen = catalog.select(
        dataclasses.replace(template, options=options_of(template.options, 0)), [args.name]
    )
    entry = chosen.only()
    devices = _devices(args, chosen.template.device or "cpu", ranks)
    check_lists(template.options, settings, world or len(devices))
    threads = args.threads
    if threads is None and "OMP_NUM_THREADS" not in os.environ:
        threads = max(1, len(cpu.cores()) // len(devices))
    side = dataclasses.replace(chosen.side(entry), options=template.options, threads=threads)
    job = Job(
        side=side, devices=devices, settings=settings, timeout=args.timeout, setup_timeout=args.setup_timeout
    )
    budget = args.budget
    if not budget and entry.unit in ("tok", "token", "tokens"):
        budget = _TOKEN_BUDGET
    return job, ParallelResult(
        entry.name,
        variant=entry.variant,
        size=side.size,
        unit=entry.unit,
        balance=settings.balance,
        share_gpu=settings.share_gpu,
        bf16_gradients=settings.bf16_gradients,
        simulated_speeds=settings.simulated_speeds,
        budget=budget,
        bandwidth=args.bandwidth * 1e9,
    )


def _report(args: argparse.Namespace, job: Job, result: ParallelResult, *, save: bool = True) -> None:
    machine = environment.describe(job.side.project)
    saving = Saving()
    if save:
        saving.json(args.json, record.document("ddp", machine, [record.encode(result)], seed=args.seed))
        if args.html:
            saving.text(args.html, ddp_views.page(result, machine))
    ddp_views.show(result, machine, verbose=args.verbose)
    if save:
        saving.finish(f"Saved in {args.json}")


def _say(job: Job, phase: str) -> None:
    print(printable(f"{job.side.name}: {phase}"), file=sys.stderr)


def _on_this_machine(args: argparse.Namespace) -> ParallelResult:
    _flags.check_outputs(args)
    job, result = _prepare(args, args.nproc, args.nproc)
    from stepbench.ddp.supervisor import supervise  # imports torch

    result.update(supervise(job, lambda phase: _say(job, phase)))
    _report(args, job, result)
    return result


def _as_rank(args: argparse.Namespace) -> ParallelResult:
    """Under the user's own torchrun. Each node prints the report, and one rank saves it."""
    die_with_parent()  # torchrun gives each rank a session of its own, which would outlive it
    rank = int(os.environ["RANK"])
    local_rank = int(os.environ["LOCAL_RANK"])
    world = int(os.environ["WORLD_SIZE"])
    ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    if args.nproc not in (None, ranks):
        raise BadInput(f"--nproc {args.nproc}: torchrun has started {ranks} rank(s) on this node")
    args.json = args.json or record.default_path(args.command)
    if rank == 0:
        _flags.check_outputs(args)
    job, result = _prepare(args, ranks, world)
    from stepbench.ddp import torchrun  # imports torch

    def say(phase: str) -> None:
        if local_rank == 0:
            _say(job, phase)

    fields, left = torchrun.supervise(job, say)
    result.update(fields)
    first_of_node = rank - local_rank
    left_from_here = [other for other in left if other >= first_of_node]
    if left_from_here and rank == left_from_here[0]:
        _report(args, job, result, save=rank == left[0])
    return result


def main(args: argparse.Namespace) -> Exit:
    run = _as_rank if "TORCHELASTIC_RUN_ID" in os.environ else _on_this_machine
    result = run(args)
    if result.status != "ok":
        return Exit.ERROR
    return Exit.FINE
