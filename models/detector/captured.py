"""The whole step as a CUDA graph, one for each image size and bucket, so the host launches it once."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from models.detector import kernels
from models.detector.casting import CastOnce
from models.detector.config import CriterionConfig
from models.detector.data.batch import Batch, Target
from models.detector.denoising import DRAWS
from models.detector.model import Detector
from models.detector.spreading import SpreadAdamW, clip_gradients
from models.detector.targets import pad_targets
from models.detector.training import Inputs, Speedups, Trainer, TrainingConfig
from models.runtime.exchange import Exchange
from models.runtime.graphs import Recording, warming_up, without_host_calls
from models.runtime.optimizers import GraphGuard, at_rates
from models.runtime.precompile import precompile


class Shape(NamedTuple):
    """What one graph is good for."""

    images: tuple[int, ...]
    dtype: torch.dtype
    capacity: int


def _tensors(inputs: Inputs) -> list[Tensor]:
    return [inputs.images, *inputs.padded, inputs.noise]


@contextmanager
def rehearsal(trainer: Trainer) -> Iterator[None]:
    """Steps taken inside leave no trace in the weights, the statistics, the optimiser or the average."""
    moments = [value for state in trainer.optimiser.state.values() for value in state.values()]
    state = [trainer.watch.step, trainer.watch.first_bad, *moments]
    for module in (trainer.model, trainer.ema):
        state += [*module.parameters(), *module.buffers()]
    saved, scaler = [tensor.detach().clone() for tensor in state], trainer.scaler.state_dict()
    try:
        yield
    finally:
        with torch.no_grad():
            # Moments that were made inside must stay where a graph will look for them, and start at zero.
            for made in trainer.optimiser.state.values():
                torch._foreach_zero_(list(made.values()))
            for tensor, value in zip(state, saved, strict=True):
                tensor.copy_(value)
        trainer.scaler.load_state_dict(scaler)


class CapturedTrainer(Trainer):
    """A graph reads fixed addresses: resume with `load_state_dict`, and never move the model."""

    # More launches cost the host time, so this pays only in a graph.
    _adamw = SpreadAdamW

    def __init__(
        self, model: Detector, criterion: CriterionConfig, config: TrainingConfig, speedups: Speedups
    ) -> None:
        if not (speedups.static_shapes and speedups.fused_adamw):
            raise ValueError("a CUDA graph needs static shapes, the vectorised criterion and fused AdamW")
        super().__init__(model, criterion, config, speedups)
        if isinstance(self.module, CastOnce):
            self.module.two_streams = True
        self.graphs: dict[Shape, tuple[Recording, Inputs]] = {}
        self._images: dict[object, Tensor] = {}
        self._rates: list[Tensor] = []
        self._shares = [torch.zeros((), device=self.device) for _ in ("keep", "take")]
        self._loss = torch.zeros((), device=self.device)
        self._stream = torch.cuda.Stream(self.device)
        # Nothing in the pool outlives a replay, so the graphs can share it and run in any order.
        self._pool = torch.cuda.graph_pool_handle()
        self._joined = False

    def join(self, exchange: Exchange) -> None:
        if self.graphs:
            raise RuntimeError("join the other ranks before the first step, which is captured")
        super().join(exchange)
        self._joined = True

    def step(self, batch: Batch) -> Tensor:
        inputs = self.transfer(batch)
        shape = Shape(tuple(inputs.images.shape), inputs.images.dtype, inputs.padded.labels.shape[1])
        if shape not in self.graphs:
            self.capture([shape])
        self._guard.check(self.optimiser)
        graph, fixed = self.graphs[shape]
        for destination, source in zip(_tensors(fixed), _tensors(inputs), strict=True):
            destination.copy_(source)
        rates, *shares = self._advance()
        for scalar, value in zip(self._rates + self._shares, rates + shares, strict=True):
            scalar.fill_(value)
        graph.replay()
        self.watch.check(wait=self.config.debug_nan)
        return self._loss.clone()

    def capture(self, shapes: Iterable[Shape]) -> None:
        """Get ready for these shapes now. Any other is captured in the step that first meets it."""
        if dist.is_available() and dist.is_initialized() and not self._joined:
            raise ValueError("a graph leaves out DistributedDataParallel: call join, or use Trainer")
        # The largest first, so that the others fit in the memory that it leaves in the pool.
        wanted = sorted(set(shapes) - set(self.graphs), key=lambda s: (s.images, s.capacity), reverse=True)
        if not self.graphs:
            self._adopt_optimiser()
        self._guard.check(self.optimiser)
        with at_rates(self.optimiser, self._rates):
            self._capture({shape: self._blank(shape) for shape in wanted})

    def _adopt_optimiser(self) -> None:
        """Until the first capture, it may be given more groups or be replaced."""
        groups = self.optimiser.param_groups
        if not (isinstance(self.optimiser, torch.optim.Adam) and all(group["fused"] for group in groups)):
            raise ValueError("a CUDA graph needs fused Adam or AdamW: use Trainer for another optimiser")
        self._rates = [torch.zeros((), device=self.device) for _ in groups]
        self._guard = GraphGuard(self.optimiser)

    def _capture(self, blanks: dict[Shape, Inputs]) -> None:
        for group in self.optimiser.param_groups:
            group["capturable"] = False

        # Compiling, choosing algorithms and making the optimiser's state cannot happen inside a capture.
        with warming_up(self._stream), rehearsal(self), without_host_calls():
            if blanks and not self.graphs and self.speedups.fused_kernels and kernels.available(self._loss):
                # Junk is as safe as a step that has diverged: no kernel's output is an unchecked index.
                precompile(kernels.__name__, lambda: self._backward(next(iter(blanks.values()))))
                self.optimiser.zero_grad()
            for inputs in blanks.values():
                self._on_device(inputs)
        for group in self.optimiser.param_groups:
            group["capturable"] = True
        for shape, inputs in blanks.items():
            work = functools.partial(self._on_device, inputs)
            self.graphs[shape] = Recording(work, self._stream, self._pool), inputs

    def _on_device(self, inputs: Inputs) -> None:
        with self._summing():
            self._loss.copy_(self._backward(inputs, self._weight))
        self._update(*self._shares)

    def _clip(self) -> None:
        clip_gradients(self.parameters, self.config.max_gradient_norm)

    def _blank(self, shape: Shape) -> Inputs:
        """The tensors that a graph will read, holding for now images of noise with a box each."""
        key = shape.images, shape.dtype
        if key not in self._images:
            images = torch.empty(
                shape.images, dtype=shape.dtype, device=self.device, memory_format=self.layout
            )
            self._images[key] = images.random_(2, generator=torch.Generator(self.device))
        targets = [Target(torch.zeros(1, dtype=torch.long), torch.full((1, 4), 0.5))] * shape.images[0]
        padded = pad_targets(targets, self.criterion, shape.capacity).to(self.device)
        noise = torch.zeros(*padded.slot_targets.shape, DRAWS, device=self.device)
        return Inputs(self._images[key], padded, noise, targets)
