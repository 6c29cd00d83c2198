"""Parts that the backbone, the encoder and the decoder share."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.detector import kernels

Activation = Literal["none", "silu", "scaled_relu"]


class Fusable(nn.Module):
    """A module with a Triton kernel that computes what its plain code does. See `Detector.fuse`."""

    fused = False

    def runs_fused(self, x: Tensor) -> bool:
        return self.fused and kernels.available(x)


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
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, groups=groups, bias=False)
        self.norm = nn.BatchNorm2d(outputs)
        self.activation = activation
        self.gain = nn.Parameter(torch.ones(1)) if activation == "scaled_relu" else None
        self.shift = nn.Parameter(torch.zeros(1)) if activation == "scaled_relu" else None

    def forward(self, x: Tensor) -> Tensor:
        return self.normalise(self.conv(x))

    def normalise(self, x: Tensor) -> Tensor:
        if self.runs_fused(x) and self.norm.training and is_channels_last(x) and x.shape[1] % 8 == 0:
            from models.detector.kernels.batch_norm import norm_and_activate

            return norm_and_activate(x, self.norm, self.activation, self.gain, self.shift)
        x = self.norm(x)
        if self.gain is not None and self.shift is not None:
            return (x.relu() * self.gain + self.shift).to(x.dtype)
        return F.silu(x) if self.activation == "silu" else x


class MLP(nn.Module):
    def __init__(self, *widths: int, activation: Callable[[Tensor], Tensor] = F.relu) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths))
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


class SelfAttention(nn.Module):
    """Positions are added to the queries and keys, and not to the values."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query_key = nn.Linear(width, 2 * width)
        self.value = nn.Linear(width, width)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, position: Tensor, visible: Tensor | None = None) -> Tensor:
        query, key = self.query_key(x + position).unflatten(-1, (2, self.heads, -1)).unbind(2)
        value = self.value(x).unflatten(-1, (self.heads, -1))
        mixed = F.scaled_dot_product_attention(
            query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), attn_mask=visible
        )
        return self.output(mixed.transpose(1, 2).flatten(2))
