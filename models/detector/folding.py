"""Convolutions with few channels, made wide enough for a GPU's matrix units.

cuDNN works on tiles of 32 channels or more, so on 8 or 16 it mostly multiplies padding. In channels-last
memory, four pixels side by side are also one pixel with four times the channels, and a convolution over
those, with the weights laid out to match, gives the same sums.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FOLD = 4
MOST_CHANNELS = 16


@functools.cache
def _placement(size: int, stride: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """[FOLD, 1, 3 * 3 * span, size * size]: where each tap of a kernel lies, for each of the four outputs."""
    before, span = (size - 1) // 2, FOLD * stride
    places = torch.zeros(FOLD, 3, 3 * span, size * size)
    for pixel in range(FOLD):
        top, left = 1 - before, span + pixel * stride - before
        places[pixel, top : top + size, left : left + size] = torch.eye(size * size).view(size, size, -1)
    return places.view(FOLD, 1, -1, size * size).to(device, dtype)


def foldable(conv: nn.Conv2d, x: Tensor) -> bool:
    narrow = conv.out_channels <= MOST_CHANNELS and conv.groups == 1
    whole = x.shape[3] % (FOLD * conv.stride[0]) == 0
    return narrow and whole and x.is_contiguous(memory_format=torch.channels_last)


def folded_conv(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """A 3 x 3 convolution, or a 2 x 2 one that sees zeros below and to the right and so keeps the size."""
    outputs, inputs, size, _ = conv.weight.shape
    stride = conv.stride[0]
    taps = conv.weight.permute(0, 2, 3, 1).flatten(1, 2)
    weight = _placement(size, stride, x.device, taps.dtype) @ taps
    weight = weight.view(FOLD * outputs, 3, 3, -1).permute(0, 3, 1, 2)
    wide = x.permute(0, 2, 3, 1).flatten(2).unflatten(2, (-1, FOLD * stride * inputs)).permute(0, 3, 1, 2)
    y = F.conv2d(wide, weight, stride=(stride, 1), padding=1)
    return y.permute(0, 2, 3, 1).flatten(2).unflatten(2, (-1, outputs)).permute(0, 3, 1, 2)
