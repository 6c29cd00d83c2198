"""The switches of a step that declares none: the known speed-ups, applied from outside."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from stepbench.compare import room
from stepbench.compare.comparison import Observed
from stepbench.compare.rounds import Participant, Round
from stepbench.core import speed_ups
from stepbench.core.side import Side
from stepbench.core.speed_ups import Survey
from stepbench.errors import BadInput
from stepbench.host.cpu import cores
from stepbench.host.memory import available_bytes
from stepbench.measure.catalog import Catalog
from stepbench.measure.live import Failed
from stepbench.measure.single import blank
from stepbench.measure.timing import Schedule
from stepbench.process.launcher import Launcher, start_worker
from stepbench.process.worker import WorkerError
from stepbench.tune.recipe import edits
from stepbench.tune.recipe.switches import DeclaredSwitch, SwitchSet, benchmark, select

TOLERANCE = 2**-8
"""One unit in the last place of bf16, to which autocast rounds a model's outputs."""
_YARDSTICK_SEEDS = (1, 2, 3)
_FEWEST_WORKERS, _MOST_WORKERS = 2, 8
_NEEDS_A_GPU = "needs a GPU"


def _switch(name: str, option: str, value: object, has_it: bool, *lacks: str | bool | None) -> DeclaredSwitch:
    """`lacks` are reasons why it cannot be applied, each false where it does not hold."""
    switch = DeclaredSwitch(name, {speed_ups.PREFIX + option: str(value).lower()})
    if has_it:
        switch.left_out = "the step has it already"
        switch.is_already_on = True
    else:
        switch.unavailable = next((lack for lack in lacks if isinstance(lack, str)), None)
    return switch


def _arithmetic(survey: Survey, no_gpu: str | bool, no_model: str | bool) -> Iterator[DeclaredSwitch]:
    too_old = survey.is_before_ampere and "needs Ampere or later"
    not_fp32 = survey.precision != "float32" and f"the step computes in {survey.precision}"
    yield _switch("tf32", "tf32", True, survey.has_tf32, no_gpu, too_old, not_fp32)
    yield _switch("bf16", "precision", "bf16", survey.precision == "bfloat16", no_model, too_old, not_fp32)
    fp16 = _switch("fp16", "precision", "fp16", survey.precision == "float16", no_model, not_fp32)
    fp16.opt_in = not survey.is_before_ampere  # bf16 is as fast, and needs no scaler
    yield fp16


def _kernels(survey: Survey, no_gpu: str | bool, no_model: str | bool) -> Iterator[DeclaredSwitch]:
    yield _switch("compile", "compile", "default", survey.is_compiled, no_model)
    compiles_itself = survey.is_compiled and 'the step compiles itself: try mode="reduce-overhead" there'
    has_graphs = survey.has_cuda_graphs
    yield _switch(
        "compile_cuda_graphs", "compile", "reduce-overhead", has_graphs, no_gpu, no_model, compiles_itself
    )
    no_convolutions = no_model or (not survey.has_convolutions and "the model has no 2-D convolution")
    yield _switch("channels_last", "channels_last", True, survey.is_channels_last, no_convolutions)
    yield _switch(
        "cudnn_benchmark", "cudnn_benchmark", True, survey.has_cudnn_benchmark, no_gpu, no_convolutions
    )
    yield _switch("liger", "liger", True, survey.has_liger, no_model, survey.liger_lacks)


def _attention(survey: Survey, no_gpu: str | bool) -> Iterator[DeclaredSwitch]:
    not_eager = not survey.has_eager_attention and "it is no transformers model with eager attention"
    yield _switch("sdpa", "sdpa", True, survey.calls_sdpa, not_eager)
    no_call = (
        not (survey.calls_sdpa or survey.has_eager_attention) and "it calls no scaled_dot_product_attention"
    )
    too_old = survey.is_before_ampere and "needs Ampere or later"
    cudnn = _switch("attention_cudnn", "attention", "cudnn", False, no_gpu, no_call, too_old)
    efficient = _switch("attention_efficient", "attention", "efficient", False, no_gpu, no_call)
    for switch in (cudnn, efficient):
        if not switch.unavailable and not survey.calls_sdpa:
            switch.needs.append("sdpa")
    if not cudnn.unavailable and survey.precision == "float32":
        cudnn.needs.append("bf16")
    yield from (cudnn, efficient)


def _loading(survey: Survey, no_gpu: str | bool, workers: int) -> Iterator[DeclaredSwitch]:
    loader = survey.loader or speed_ups.SurveyedLoader("", 0, False, False, False)
    no_loader = not survey.loader and "the step has no DataLoader"
    is_stream = loader.is_stream and "each worker would repeat an IterableDataset that does not shard itself"
    more = _switch("workers", "workers", workers, loader.workers >= workers, no_loader, is_stream)
    yield more
    yield _switch("pin_memory", "pin_memory", True, loader.is_pinned, no_gpu, no_loader)
    no_workers = not loader.workers and more.unavailable
    persistent = _switch("persistent_workers", "persistent_workers", True, loader.is_persistent, no_workers)
    if not (loader.workers or no_workers):
        persistent.needs.append("workers")
    yield persistent


def offered(survey: Survey, device: str) -> dict[str, DeclaredSwitch]:
    no_gpu = device != "cuda" and _NEEDS_A_GPU
    no_model = not survey.has_model and "no module was seen to train outside compiled code"
    workers = min(max(len(cores()) - 1, _FEWEST_WORKERS), _MOST_WORKERS)
    cannot_fuse = not survey.can_fuse and "it has no Adam, AdamW or SGD of torch.optim"
    no_blocks = not survey.blocks and "the model has no stack of like layers without batch norm"
    checkpointing = _switch(
        "checkpointing", "checkpointing", True, survey.is_checkpointed, no_model, no_blocks
    )
    checkpointing.for_memory = True
    switches = [
        *_arithmetic(survey, no_gpu, no_model),
        *_kernels(survey, no_gpu, no_model),
        *_attention(survey, no_gpu),
        _switch("fused_optimiser", "fused_optimiser", True, survey.is_fused, cannot_fuse),
        *_loading(survey, no_gpu, workers),
        checkpointing,
    ]
    for switch in switches:
        if switch.measurable:
            switch.edit = edits.edit(switch.name, survey, device, workers)
    return {switch.name: switch for switch in switches}


def _with(side: Side, option: str, value: object) -> Side:
    return dataclasses.replace(side, options={**side.options, speed_ups.PREFIX + option: str(value)})


def _look_at(side: Side, timeout: float) -> tuple[dict[str, Any], Survey]:
    free_before = available_bytes()
    with start_worker(_with(side, "survey", "true"), timeout) as worker:
        try:
            facts = worker.call("set_up")
            if "value" in facts:
                raise BadInput(f"{side.name} reports a quantity and has no step")
            facts |= worker.call("warm_up", steps=1)
            facts["host_bytes"] = free_before - available_bytes()
            return facts, msgspec.convert(worker.call("survey"), Survey)
        except WorkerError as error:
            raise BadInput(f"{side.name}: {error}") from None


def load_switches(
    chosen: Catalog, only: Sequence[str], include: Sequence[str], timeout: float, *, has_cap: bool
) -> SwitchSet:
    """Runs the step once, to see what it is made of."""
    entry = benchmark(chosen)
    plain = chosen.side(entry)
    facts, survey = _look_at(plain, timeout)
    device = facts["device"]["type"]
    by_name = offered(survey, device)
    by_name["checkpointing"].opt_in = not has_cap
    select(by_name, only, include)
    for switch in by_name.values():
        fixed = switch.on.keys() & plain.options.keys()
        lacking = [need for need in switch.needs if not by_name[need].measurable]
        if switch.measurable and fixed:
            switch.left_out = f"ruled out by -u {min(fixed)}"
        elif switch.measurable and lacking:
            switch.left_out = f"needs {lacking[0]}"
    if plain.script and device == "cpu":  # a machine with a card may still be asked to train on its CPU
        plain = dataclasses.replace(plain, device="cpu")
    return SwitchSet(entry, plain, by_name, facts, is_outside=True)


def _first_results(switches: SwitchSet, seeds: Sequence[int], timeout: float) -> dict[int, Observed]:
    """Of several, one that fails is left out."""
    participants = {}
    for seed in seeds:
        side = _with(switches.plain, "perturb", seed)
        participants[seed] = Participant(side, blank(side, switches.entry), "never", frozenset(["weights"]))
    schedule = Schedule(warmup=4, timeout=timeout)
    with Launcher(forks=False) as launcher, Round(list(participants.values()), schedule, launcher) as round_:
        round_.prepare()
    return {seed: each.observed for seed, each in participants.items() if each in round_.sides}


def yardstick(switches: SwitchSet, timeout: float) -> list[Observed]:
    """The plain step's first results, with other random numbers and its weights rounded otherwise."""
    runs: dict[int, Observed] = {}
    # A full card only fails a worker, whereas a full host has its programs killed.
    fit_the_host = room.workers_on_the_host(switches.facts["host_bytes"]) >= len(_YARDSTICK_SEEDS)
    if switches.plain.device != "cpu" and fit_the_host:
        with contextlib.suppress(Failed):
            runs = _first_results(switches, _YARDSTICK_SEEDS, timeout)
    for seed in _YARDSTICK_SEEDS:
        if seed in runs:
            continue
        try:
            runs |= _first_results(switches, [seed], timeout)
        except Failed as failed:
            raise BadInput(f"{switches.plain.name}: {failed.error}") from None
    return list(runs.values())
