"""Parts that the backbone, the encoder and the decoder share."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.detector import aside, kernels
from models.detector.denoising import visibility
from models.detector.folding import foldable, folded_conv
from models.runtime.compilers import emulates_bf16

Activation = Literal["none", "silu", "scaled_relu"]
NORM_EPS = 1e-5


class Fusable(nn.Module):
    """A module with a Triton kernel that computes what its plain code does. See `Detector.fuse`."""

    fused = False

    def runs_fused(self, x: Tensor) -> bool:
        return self.fused and kernels.available(x)

    def runs_fused_on_map(self, x: Tensor) -> bool:
        """The kernels for feature maps need channels-last, and channels in eights."""
        return self.runs_fused(x) and is_channels_last(x) and x.shape[1] % 8 == 0

    def alone_and_with(self, x: Tensor, addend: Tensor) -> tuple[Tensor, Tensor]:
        """`x` and `x + addend`, for matrix products to read. A kernel rounds both as autocast would."""
        if self.runs_fused(x) and x.shape == addend.shape and torch.is_autocast_enabled(x.device.type):
            from models.detector.kernels.sums import fused_round

            return fused_round(x, addend, torch.get_autocast_dtype(x.device.type))
        return x, x + addend


def full_precision(x: Tensor) -> Tensor:
    """At least float32: bfloat16 would place a box no closer than two pixels in 512."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def is_channels_last(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last)


def join_channels(parts: Sequence[Tensor]) -> Tensor:
    if is_channels_last(parts[0]):
        # `cat` copies 16 bytes at a time only where it sees its inputs as contiguous.
        return torch.cat([part.permute(0, 2, 3, 1) for part in parts], -1).permute(0, 3, 1, 2)
    return torch.cat(list(parts), 1)


class Conv(Fusable, nn.Conv2d):
    """It has no bias."""

    def is_product(self, x: Tensor) -> bool:
        """Whether it runs as a matrix product, which unlike cuDNN reads a slice of channels where it lies."""
        if not (self.runs_fused(x) and x.stride(1) == 1 and x.element_size() == 2):
            return False
        return self.kernel_size == self.stride == (1, 1) and self.groups == 1

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.is_product(input):
            pixels = input.permute(0, 2, 3, 1)
            y = F.linear(pixels.flatten(0, 2), weight.flatten(1))
            return y.unflatten(0, pixels.shape[:3]).permute(0, 3, 1, 2)
        if self.runs_fused_on_map(input) and self._shrinks(input):
            from models.detector.kernels.depthwise import fused_shrink

            return fused_shrink(input, weight)
        return super()._conv_forward(input, weight, bias)

    def _shrinks(self, x: Tensor) -> bool:
        depthwise = self.groups == self.in_channels == self.out_channels
        even = x.shape[2] % 2 == x.shape[3] % 2 == 0
        return depthwise and even and (self.kernel_size, self.stride) == ((3, 3), (2, 2))


class ConvNorm(Fusable):
    """Convolution, batch norm, activation. `scaled_relu` is a ReLU with a learnt scalar gain and shift."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 1,
        activation: Activation = "none",
        *,
        stride: int = 1,
        depthwise: bool = False,
    ) -> None:
        super().__init__()
        groups = inputs if depthwise else 1
        self.conv = Conv(inputs, outputs, kernel, stride, (kernel - 1) // 2, groups=groups, bias=False)
        self.norm = nn.BatchNorm2d(outputs)
        self.activation = activation
        self.gain = nn.Parameter(torch.ones(1)) if activation == "scaled_relu" else None
        self.shift = nn.Parameter(torch.zeros(1)) if activation == "scaled_relu" else None

    def forward(self, x: Tensor, home: Tensor | None = None) -> Tensor:
        """A kernel writes the result into `home`, which is a slice of a wider map. Plain code ignores it."""
        return self.normalise(self._convolve(x), home)

    def _convolve(self, x: Tensor) -> Tensor:
        if self.runs_fused(x) and self.conv.kernel_size == (3, 3) and foldable(self.conv, x):
            return folded_conv(self.conv, x)
        if gradients_aside := aside.current.get():
            return gradients_aside.convolve(self.conv, x, self.conv.is_product(x))
        return self.conv(x)

    def normalise(self, x: Tensor, home: Tensor | None = None) -> Tensor:
        if self.runs_fused_on_map(x) and self.norm.training:
            from models.detector.kernels.batch_norm import norm_and_activate

            return norm_and_activate(x, self.norm, self.activation, self.gain, self.shift, home)
        x = self.norm(x)
        if self.gain is not None and self.shift is not None:
            return (x.relu() * self.gain + self.shift).to(x.dtype)
        return F.silu(x) if self.activation == "silu" else x


class Tap(Fusable):
    """A map on its way to a `cat`, and its channels from `start` on, for a convolution that reads them."""

    def forward(self, x: Tensor, start: int = 0) -> tuple[Tensor, Tensor]:
        if self.runs_fused(x) and x.stride(1) == 1 and x.shape[1] % 8 == start % 8 == 0:
            from models.detector.kernels.routing import fused_tap

            return fused_tap(x, start)
        return x, x[:, start:] if start else x


class Linear(Fusable, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if gradients_aside := aside.current.get():
            return gradients_aside.linear(self, input)
        if self.runs_fused(input):
            from models.detector.kernels.bias import fused_linear

            return fused_linear(self, input)
        return super().forward(input)


class ResidualNorm(Fusable):
    """Layer norm of `x + y`. `gates` is twice as wide, and holds the logits of a factor for each."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(
        self, x: Tensor, y: Tensor | None = None, gates: Tensor | None = None, *, rounded: bool = False
    ) -> Tensor:
        """`rounded` gives the result in `x`'s precision, for when only a matrix product will read it."""
        dtype = x.dtype if rounded else self.weight.dtype
        if self.runs_fused(x):
            from models.detector.kernels.layer_norm import fused_norm

            return fused_norm(x, y, gates, self.weight, self.bias, NORM_EPS, dtype)
        if y is not None and gates is not None:
            keep, take = gates.sigmoid().chunk(2, -1)
            x = keep * x + take * y
        elif y is not None:
            x = x + y
        return F.layer_norm(x.to(self.weight.dtype), self.weight.shape, self.weight, self.bias, NORM_EPS).to(
            dtype
        )


class MLP(nn.Module):
    def __init__(self, *widths: int, activation: Callable[[Tensor], Tensor] = F.relu) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Linear(inputs, outputs) for inputs, outputs in pairwise(widths))
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        for index, layer in enumerate(self.layers):
            x = layer(self.activation(x) if index else x)
        return x

    def starting_at_zero(self) -> "MLP":
        """For a head that corrects an estimate: at first it leaves the estimate alone."""
        for parameter in self.layers[-1].parameters():
            nn.init.zeros_(parameter)
        return self


class SelfAttention(Fusable):
    """Positions are added to the queries and keys, and not to the values."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query_key = Linear(width, 2 * width)
        self.value = Linear(width, width)
        self.output = Linear(width, width)

    def forward(self, x: Tensor, position: Tensor, visible: Tensor | None = None) -> Tensor:
        """`visible` is a mask, or each token's group as `visibility` takes them."""
        x, placed = self.alone_and_with(x, position)
        query_key = self.query_key(placed).unflatten(-1, (2, self.heads, -1))
        value = self.value(x).unflatten(-1, (self.heads, -1))
        return self.output(self._mix(query_key, value, visible).flatten(2))

    def _mix(self, query_key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
        if visible is not None and visible.dim() == 1:
            if self._has_kernel(value):
                from models.detector.kernels.attention import fused_attention

                return fused_attention(query_key, value, visible)
            visible = visibility(visible)
        query, key = (part.transpose(1, 2) for part in query_key.unbind(2))
        return F.scaled_dot_product_attention(query, key, value.transpose(1, 2), visible).transpose(1, 2)

    def _has_kernel(self, value: Tensor) -> bool:
        # Triton leaves the matrix units of cards before Ampere unused.
        matrix_units = value.element_size() == 2 and not emulates_bf16(value.device)
        return matrix_units and self.runs_fused(value) and value.shape[-1] in (16, 32, 64)
