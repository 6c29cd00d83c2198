"""The training step: forward, criterion, backward, clipping, AdamW with warm-up, and the EMA."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from models.detector.casting import CastOnce
from models.detector.config import CriterionConfig
from models.detector.criterion import reference, terms, tuned
from models.detector.data.batch import Batch, Target
from models.detector.denoising import DRAWS, add_noise
from models.detector.divergence import DivergenceWatch
from models.detector.ema import ForeachEMA, LoopEMA
from models.detector.model import Detector
from models.detector.targets import PaddedTargets, bucket, pad_targets, send
from models.runtime.exchange import Buckets, Exchange
from models.runtime.optimizers import Groups, at_rates, load_in_place, parameter_groups

Precision = Literal["bf16", "fp16", "fp32"]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class TrainingConfig:
    learning_rate: float = 2e-4
    warmup_steps: int = 500
    """The warm-up multiplies each group's `lr`, whatever a scheduler has set it to."""
    weight_decay: float = 1e-4
    max_gradient_norm: float = 0.1
    precision: Precision = "bf16"
    debug_nan: bool = False
    """Check the boxes too, and wait for the answer at every step."""
    seed: int = 0
    """Of the denoising queries' noise."""
    groups: Groups = field(default_factory=dict, hash=False)
    """Such as `{"^backbone": {"lr": 1e-4}}`. Other parameters take the settings above."""


@dataclass(frozen=True)
class Speedups:
    """Ways to do the same step faster. With none it is the reference."""

    channels_last: bool = False
    fused_kernels: bool = False
    """The model's Triton kernels, and one cast for all weights."""
    vectorised_criterion: bool = False
    fused_adamw: bool = False
    foreach_ema: bool = False
    static_shapes: bool = False
    """Pad boxes and denoising queries to a bucket's size. Needs the vectorised criterion."""


EVERY_SPEEDUP = Speedups(**{speedup.name: True for speedup in fields(Speedups)})


class Inputs(NamedTuple):
    """All that one step reads, on the device but for `targets`."""

    images: Tensor
    padded: PaddedTargets
    noise: Tensor
    targets: list[Target]


def as_fractions(images: Tensor) -> Tensor:
    return images / 255 if images.dtype == torch.uint8 else images


class Trainer:
    """`model` holds the weights and `module` is what gets called. For DDP, wrap that, or call `join`."""

    _adamw: type[torch.optim.AdamW] = torch.optim.AdamW

    def __init__(
        self,
        model: Detector,
        criterion: CriterionConfig,
        config: TrainingConfig,
        speedups: Speedups,
        mark: Callable[[str], None] = lambda stage: None,
    ) -> None:
        if speedups.static_shapes and not speedups.vectorised_criterion:
            raise ValueError("static shapes need the vectorised criterion")
        if criterion.classes != model.config.classes:
            raise ValueError(
                f"the model has {model.config.classes} classes and the criterion {criterion.classes}"
            )
        self.criterion, self.config, self.speedups, self.mark = criterion, config, speedups, mark
        self.device = next(model.parameters()).device
        self.layout = torch.channels_last if speedups.channels_last else torch.contiguous_format
        self.model = model.fuse(speedups.fused_kernels).train()
        model.to(memory_format=self.layout)  # type: ignore[call-overload]
        self.module: nn.Module = CastOnce(model) if speedups.fused_kernels else model
        self.ema = ForeachEMA(model) if speedups.foreach_ema else LoopEMA(model)
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimiser = self._adamw(
            parameter_groups(model, config.groups),
            config.learning_rate,
            weight_decay=config.weight_decay,
            fused=speedups.fused_adamw or None,
        )
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=config.precision == "fp16")
        self.generator = torch.Generator(self.device).manual_seed(config.seed)
        self.watch = DivergenceWatch(self.device)
        self.steps = 0
        self._summing: Callable[[], AbstractContextManager[None]] = nullcontext
        self._weight = 1.0

    def join(self, exchange: Exchange) -> None:
        """Have `step` train as one of the default process group's ranks, which start with equal weights."""
        model = self.model
        head = [model.decoder, model.label_embedding, model.proposals]
        groups = [nn.ModuleList(head), model.encoder, model.backbone]
        self._summing = Buckets([group.parameters() for group in groups], exchange).summing
        # The criterion divides by the ranks' mean number of boxes. That already weighs every box alike,
        # however many images a rank has, so the ranks get equal weights.
        self._weight = 1 / dist.get_world_size()

    def step(self, batch: Batch) -> Tensor:
        """Train on one batch and return its loss. Raises `Diverged`, on a GPU possibly a step or two late."""
        with self._summing():
            loss = self.backward(batch, self._weight)
        self.update()
        return loss

    def backward(self, batch: Batch, weight: float = 1.0) -> Tensor:
        """The first half of `step`: add the gradient of `weight` times the loss, and return that product."""
        self.mark("transfer")
        return self._backward(self.transfer(batch), weight)

    def update(self) -> None:
        """The second half: use the gradients and clear them."""
        self.mark("optimiser")
        rates, keep, take = self._advance()
        with at_rates(self.optimiser, rates):
            self._update(keep, take)
        self.watch.check(wait=self.config.debug_nan)

    def finish(self) -> None:
        """Wait for the last step, and raise `Diverged` if any step was not finite."""
        self.watch.check(wait=True)

    def skipped_steps(self) -> int:
        """How many updates fp16's scaler has left out."""
        return self.steps - int(self.optimiser.state.get(self.parameters[0], {}).get("step", 0))

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that later steps depend on. A trainer with any other speed-ups can load it.

        Raises `Diverged` if a step was not finite, so that no such state replaces a good checkpoint.
        """
        self.finish()
        state = {
            "model": self.model.state_dict(),
            "ema": self.ema.state_dict(),
            "optimiser": self.optimiser.state_dict(),
            "scaler": self.scaler.state_dict(),
            "noise": {self.device.type: self.generator.get_state()},
            "steps": self.steps,
        }
        return copy.deepcopy(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Tensors are overwritten where they lie, so captured graphs stay valid."""
        load_in_place(self.optimiser, state["optimiser"])
        self.optimiser.zero_grad()
        self.model.load_state_dict(state["model"])
        self.ema.load_state_dict(state["ema"])
        if state["scaler"]:  # one that is off saves nothing
            self.scaler.load_state_dict(state["scaler"])
        self.steps = state["steps"]
        self.watch.restart(self.steps + 1)
        if self.device.type in state["noise"]:
            self.generator.set_state(state["noise"][self.device.type].cpu())
        else:  # a CPU's generator and a GPU's cannot continue each other
            self.generator.manual_seed(self.config.seed + self.steps)

    def transfer(self, batch: Batch) -> Inputs:
        most = max(target.labels.shape[0] for target in batch.targets)
        padded = pad_targets(
            batch.targets, self.criterion, bucket(most) if self.speedups.static_shapes else None
        )
        # Padding draws no noise, so every variant sees the same.
        used = int((padded.slot_groups.numpy() >= 0).sum())
        noise = torch.rand(len(batch.targets), used, DRAWS, device=self.device, generator=self.generator)
        noise = nn.functional.pad(noise, (0, 0, 0, len(padded.slot_groups) - used))
        return Inputs(send(batch.images, self.device), padded.to(self.device), noise, batch.targets)

    def loss(self, inputs: Inputs) -> Tensor:
        self.mark("forward")
        images = as_fractions(inputs.images.contiguous(memory_format=self.layout))
        noised = add_noise(inputs.padded, inputs.noise, self.criterion.classes)
        precision = self.config.precision
        with torch.autocast(self.device.type, DTYPES[precision], enabled=precision != "fp32"):
            predictions = self.module(images, noised)

        self.mark("criterion")
        if self.config.debug_nan:
            for boxes in (inputs.padded.boxes, predictions.ordinary.boxes, predictions.denoising.boxes):
                self.watch.note_boxes(boxes)
        if self.speedups.vectorised_criterion:
            loss = terms.total(tuned.criterion(predictions, inputs.padded, self.criterion))
        else:
            loss = terms.total(reference.criterion(predictions, inputs.targets, self.criterion))
        self.watch.note_loss(loss)
        return loss

    def _advance(self) -> tuple[list[float], float, float]:
        """Count a step, and return each group's learning rate in it and the EMA's two shares."""
        self.steps += 1
        warmed = min(1, self.steps / max(1, self.config.warmup_steps))
        return [group["lr"] * warmed for group in self.optimiser.param_groups], *self.ema.advance()

    # These two are all of the step's work on the device, and are what a CUDA graph records.

    def _backward(self, inputs: Inputs, weight: float = 1.0) -> Tensor:
        loss = self.loss(inputs) * weight
        self.mark("backward")
        self.scaler.scale(loss).backward()
        return loss.detach()

    def _update(self, keep: float | Tensor, take: float | Tensor) -> None:
        self.scaler.unscale_(self.optimiser)
        self._clip()
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        self.watch.next_step()
        self.mark("EMA")
        self.ema.blend(self.model, keep, take)

    def _clip(self) -> None:
        nn.utils.clip_grad_norm_(self.parameters, self.config.max_gradient_norm)
