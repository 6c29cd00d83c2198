"""Puts a side's speed-ups in place, before its code runs."""

import dataclasses
from typing import Any

import torch
from torch import nn

from stepbench.core import speed_ups
from stepbench.core.side import Side
from stepbench.worker.compiling import has_compiled
from stepbench.worker.imports import Checkout
from stepbench.worker.speed_ups import building, models, perturbing
from stepbench.worker.speed_ups.finding import ModelFinder
from stepbench.worker.speed_ups.scaling import LossScaling
from stepbench.worker.speed_ups.surveying import Surveyor

_OF_THE_MODEL = ("precision", "compile", "channels_last", "sdpa", "attention", "liger", "checkpointing")


def _did_nothing(name: str, cause: str) -> str:
    return f"-u {speed_ups.PREFIX}{name} did nothing, as {cause}"


class Applied:
    """With no `apply.` option it touches nothing."""

    def __init__(self, side: Side, checkout: Checkout) -> None:
        self.options = speed_ups.among(side.options)
        self._chosen = speed_ups.read(side.options)
        self._finder = ModelFinder(self._on_model)
        self._surveyor = Surveyor(checkout)

    def install(self) -> None:
        if not self.options:
            return
        chosen = self._chosen
        self._set_flags()
        self._finder.install()
        if chosen.fused_optimiser:
            building.fuse_optimisers()
        if chosen.workers or chosen.pin_memory or chosen.persistent_workers:
            building.tune_loaders(chosen)
        if chosen.precision == "fp16":
            LossScaling().install()
        if chosen.perturb:
            perturbing.perturb_loaders(chosen.perturb)
        if chosen.survey:
            self._surveyor.install()

    def _set_flags(self) -> None:
        if self._chosen.tf32:
            torch.set_float32_matmul_precision("high")
        if self._chosen.cudnn_benchmark:
            torch.backends.cudnn.benchmark = True

    def _on_model(self, model: nn.Module) -> None:
        self._set_flags()  # the script may have set its own since
        models.adapt(model, self._chosen)
        if self._chosen.perturb:
            perturbing.perturb_model(model, self._chosen.perturb)
        if self._chosen.survey:
            self._surveyor.note_model(model)

    def warnings(self) -> list[str]:
        if not self._finder.has_found:
            idle = [name for name in _OF_THE_MODEL if getattr(self._chosen, name)]
            return [_did_nothing(name, "no module was seen to train") for name in idle]
        if self._chosen.compile and not has_compiled():
            return [_did_nothing("compile", "torch.compile made no graph of the model")]
        return []

    def survey(self, device: torch.device) -> dict[str, Any]:
        return dataclasses.asdict(self._surveyor.survey(device))
