"""Chooses how the tuned step runs: the fastest way that this device and this installation allow."""

from collections.abc import Mapping
from typing import Literal, cast

import torch

from models.micropllm.model import Config
from models.micropllm.training import Stock
from models.micropllm.tuned.model import Path, kernels_lack, portable_lack
from models.micropllm.tuned.trainer import Tuned
from models.runtime.compilers import compile_lacks
from models.runtime.optimizers import Groups
from models.runtime.training import Mark, Trainer, no_mark

Kernels = Literal["auto", "hopper", "portable", "compiled", "plain"]

# Uncompiled, the hand-written passes beat `torch.compile` on a CPU and lose to it on a GPU.
_ORDER = {"cpu": ["hopper", "plain"], "cuda": ["hopper", "portable", "compiled", "plain"]}


class Compiled(Stock):
    """Stock's own step, which therefore cannot lose to it."""

    runs_on = "torch.compile"

    def remarks(self) -> dict[str, str]:
        return super().remarks() | {"runs on": self.runs_on}


def obstacles(
    config: Config, device: torch.device, dtype: torch.dtype, *, kernels: Kernels = "auto", fp8: bool = False
) -> dict[str, str]:
    """For each path that cannot be taken here, why not."""
    found = {}
    lack = kernels_lack(config, device, dtype, any_triton=kernels == "hopper")
    if lack:
        found["hopper"] = f"the Hopper kernels need {lack}"
    lack = portable_lack(device, dtype)
    if lack:
        found["portable"] = f"the portable kernels need {lack}"
    lack = compile_lacks(device, dtype)
    if lack:
        found["compiled"] = f"torch.compile needs {lack}"
    if fp8:
        found["compiled"] = "the compiled step has no FP8 products"
    return found


def tuned_trainer(
    config: Config,
    device: torch.device,
    dtype: torch.dtype,
    mark: Mark = no_mark,
    *,
    kernels: Kernels = "auto",
    graphs: bool = True,
    groups: Groups | None = None,
    avoid: Mapping[str, str] | None = None,
    fp8: bool = False,
) -> Trainer:
    """`avoid` adds to the `obstacles`. The trainer's `remarks` say which path it took, and why."""
    blocked = obstacles(config, device, dtype, kernels=kernels, fp8=fp8) | dict(avoid or {})
    candidates: list[str] = [kernels]
    if kernels == "auto":
        candidates = _ORDER.get(device.type, ["plain"])
    reasons = []
    for path in candidates:
        if path not in blocked:
            break
        reasons.append(blocked[path])
    else:
        raise ValueError(f"kernels={kernels}: {reasons[-1]}")

    trainer: Compiled | Tuned
    if path == "compiled":
        trainer = Compiled(config, device, dtype, mark, graphs=graphs, groups=groups)
    else:
        trainer = Tuned(
            config, device, dtype, mark, graphs=graphs, groups=groups, path=cast(Path, path), fp8=fp8
        )
    if reasons:
        trainer.runs_on += f", as {', and '.join(reasons)}"
    return trainer
