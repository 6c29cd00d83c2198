"""MicroPLLM with the hand-written passes behind the interface of an ordinary module."""

from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

from models.micropllm.model import Config, MicroPLLM
from models.micropllm.tuned import plain
from models.micropllm.tuned.fp8 import fp8_lack
from models.micropllm.tuned.passes import Pass, Ready
from models.micropllm.tuned.weights import Weights
from models.runtime.compilers import TRITON_RELEASE, emulates_bf16, is_known_triton_release, triton_lacks
from models.runtime.precompile import precompile
from models.runtime.training import Mark, no_mark

Path = Literal["hopper", "portable", "plain"]
"""Whose operations the passes use: those of `kernels`, `portable` or `plain`."""


def kernels_lack(
    config: Config, device: torch.device, dtype: torch.dtype, *, any_triton: bool = False
) -> str | None:
    """What the Hopper kernels need and do not have here, or None if they can be used.

    They compile under later Tritons, but those place their barriers differently and have not run on a card.
    """
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] != 9:
        return "a Hopper GPU"
    lack = triton_lacks(device)
    if lack:
        return lack
    if dtype != torch.bfloat16:
        return "bf16"
    if config.head_size not in (32, 64, 96):
        return "a head size of 32, 64 or 96"
    if config.width % 128 or config.mlp_width % 128 or config.context % 256:
        return "width and mlp_width in multiples of 128, and context of 256"
    if not (any_triton or is_known_triton_release()):
        return f"Triton {TRITON_RELEASE}, or kernels=hopper to try them under this one"
    return None


def portable_lack(device: torch.device, dtype: torch.dtype) -> str | None:
    """The same for the portable kernels, which take any sizes."""
    if device.type != "cuda":
        return "a CUDA device"
    if dtype == torch.bfloat16 and emulates_bf16(device):
        return "fp16 or fp32 on this card, which only emulates bf16"
    return triton_lacks(device)


class TunedMicroPLLM(MicroPLLM):
    """Has MicroPLLM's state dict, and computes in `dtype` as MicroPLLM does under autocast.

    Parameters and gradients are views of flat buffers, which the backward pass writes itself. So the model
    stays on the device that it was built for, and keeps the parameters that it was built with.
    """

    def __init__(
        self,
        config: Config,
        device: torch.device,
        dtype: torch.dtype,
        mark: Mark = no_mark,
        *,
        fp8: bool = False,
    ) -> None:
        """With `fp8` the head's three products are in FP8."""
        if fp8 and (lack := fp8_lack(config, device, dtype)):
            raise ValueError(f"FP8 products need {lack}")
        super().__init__(config)
        self.fp8 = fp8
        self.to(device)
        self.mark = mark
        self.weights = Weights(self, dtype)
        self.flat_grad = self.weights.flat_grad
        self.kernels_lack = kernels_lack(config, device, dtype)
        self.path: Path = "hopper"
        if self.kernels_lack:
            self.path = "plain" if portable_lack(device, dtype) else "portable"
        self.gradient_ready: Ready | None = None
        self.reuses_casts = False
        """Set only while the weights are known to be those of the last call, which saves casting them.

        The model cannot tell by itself: neither a fused optimiser nor a write to `.data` leaves a trace.
        """
        self._compiled = False

    @property
    def uses_kernels(self) -> bool:
        """Whether it takes the Hopper kernels. Set to False, it takes the plain path."""
        return self.path == "hopper"

    @uses_kernels.setter
    def uses_kernels(self, hopper: bool) -> None:
        self.path = "hopper" if hopper else "plain"

    @property
    def ops(self) -> ModuleType:
        # Imported only when taken, as Triton may be missing, and Gluon may have changed.
        if self.path == "hopper":
            from models.micropllm.tuned import kernels

            return kernels
        if self.path == "portable":
            from models.micropllm.tuned import portable

            return portable
        return plain

    def forward(self, inputs: Tensor, targets: Tensor | None = None) -> Tensor:
        if targets is None or inputs.shape[1] != self.config.context:
            if self.gradient_ready:
                raise ValueError(f"data-parallel ranks need sequences of {self.config.context} + 1 tokens")
            return super().forward(inputs, targets)
        parameters = list(self.parameters())
        if list(map(id, parameters)) != list(map(id, self.weights.places)):
            raise RuntimeError(
                "a parameter of the tuned model was replaced, added or tied: copy into it instead"
            )
        if not self._compiled:
            self._compile(inputs, targets)
            self._compiled = True
        if not self.reuses_casts:
            self.weights.gather_parameters()
            for stack in self.weights.stacks:
                self.ops.cast_weights(stack)
        work = Pass(self.config, self.weights, self.ops, fp8=self.fp8)
        return _Loss.apply(work, self, inputs, targets, *parameters)

    def _compile(self, inputs: Tensor, targets: Tensor) -> None:
        if self.path == "hopper":
            precompile("models.micropllm.tuned", lambda: self._dry_run(inputs, targets))
        elif self.path == "portable":
            # They are timed as they compile. That takes memory, which a whole pass has not to spare.
            self._dry_run(inputs, targets)

    @torch.no_grad()
    def _dry_run(self, inputs: Tensor, targets: Tensor) -> None:
        """Both passes through one block. The gradients gain only zeros."""
        for stack in self.weights.stacks:
            self.ops.cast_weights(stack)
        work = Pass(self.config, self.weights, self.ops, depth=1, fp8=self.fp8)
        with torch.autocast(inputs.device.type, enabled=False):
            loss = work.forward(inputs, targets, no_mark)
            work.backward(torch.zeros_like(loss))


class _Loss(torch.autograd.Function):
    """Takes the parameters only so that autograd runs their hooks, which DistributedDataParallel needs."""

    @staticmethod
    def forward(
        ctx: Any, work: Pass, model: TunedMicroPLLM, inputs: Tensor, targets: Tensor, *_: Tensor
    ) -> Tensor:
        ctx.work, ctx.ready = work, model.gradient_ready
        with torch.autocast(inputs.device.type, enabled=False):
            return work.forward(inputs, targets, model.mark)

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[None, ...]:
        ctx.work.weights.gather_gradients()
        with torch.autocast(d_loss.device.type, enabled=False):
            ctx.work.backward(d_loss, ctx.ready)
        return (None,) * len(ctx.needs_input_grad)
