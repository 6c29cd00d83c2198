"""Takes the gradients of convolutions' and linear layers' weights on a second stream.

Nothing in the backward pass waits for those, and most of its kernels are too small to fill a card.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.detector import kernels

LAYERS_AT_A_TIME = 2

Gradients = Callable[[Tensor, Tensor], Sequence[Tensor]]
"""From a layer's input and its output's gradient, the gradients of its parameters."""

current: ContextVar["Aside | None"] = ContextVar("aside", default=None)


class Aside:
    """For one pass through one part of the model. Its layers' gradients bypass autograd until `collect`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._places: dict[int, int] = {}
        self._found: dict[int, Tensor] = {}
        self._waiting: list[Callable[[], None]] = []
        self._running: list[Callable[[], None]] = []

    @contextmanager
    def taking(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        self._places = {id(parameter): place for place, parameter in enumerate(parameters)}
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)

    def convolve(self, conv: nn.Conv2d, x: Tensor, as_product: bool) -> Tensor:
        """For one with no bias."""
        weight = conv.weight.detach()
        x = x.to(weight.dtype)
        y = conv._conv_forward(x, weight, None)
        gradients = functools.partial(_of_conv, conv, weight)
        if as_product:
            gradients = functools.partial(_of_pointwise, weight)
        return self._attach(y, x, gradients, conv.weight)

    def linear(self, layer: nn.Linear, x: Tensor) -> Tensor:
        x = x.to(layer.weight.dtype)
        y = F.linear(x, layer.weight.detach(), layer.bias.detach())
        return self._attach(y, x, _of_linear, layer.weight, layer.bias)

    def _attach(self, y: Tensor, x: Tensor, gradients: Gradients, *parameters: Tensor) -> Tensor:
        places = [self._places[id(parameter)] for parameter in parameters]
        return _PutAside.apply(y, x.detach(), functools.partial(self._put, places, gradients), *parameters)

    def _put(self, places: list[int], gradients: Gradients, x: Tensor, d_y: Tensor) -> None:
        self._waiting.append(functools.partial(self._add, places, gradients, x, d_y))
        if len(self._waiting) >= LAYERS_AT_A_TIME:
            self._start_waiting()

    def _add(self, places: list[int], gradients: Gradients, x: Tensor, d_y: Tensor) -> None:
        for place, gradient in zip(places, gradients(x, d_y), strict=True):
            self._found[place] = _sum(self._found.get(place), gradient)

    def _start_waiting(self) -> None:
        """The work before must end first: it holds its tensors, whose memory the main stream will reuse."""
        self._finish_running()
        self._running, self._waiting = self._waiting, []
        with _second_stream(self._device):
            for work in self._running:
                work()

    def _finish_running(self) -> None:
        if self._running and self._device.type == "cuda":
            torch.cuda.current_stream(self._device).wait_stream(_stream(self._device))
        self._running = []

    def collect(self, others: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Each parameter's gradient, with what reached it through autograd, which `others` has."""
        if self._waiting:
            self._start_waiting()
        self._finish_running()
        found, self._found = self._found, {}
        return [_sum(other, found[place]) if place in found else other for place, other in enumerate(others)]


class _PutAside(torch.autograd.Function):
    """Passes on a layer's output. It takes the parameters so that autograd comes to them after it."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, put: Callable[[Tensor, Tensor], None], *_: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.put = put
        ctx.layout = torch.contiguous_format if y.is_contiguous() else torch.channels_last
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        d_y = d_y.contiguous(memory_format=ctx.layout)  # once, or both streams would copy it
        ctx.put(*ctx.saved_tensors, d_y)
        return d_y, *[None] * (len(ctx.needs_input_grad) - 1)


def _sum(earlier: Tensor | None, gradient: Tensor) -> Tensor:
    return gradient if earlier is None else earlier + gradient


def _of_conv(conv: nn.Conv2d, weight: Tensor, x: Tensor, d_y: Tensor) -> Sequence[Tensor]:
    shape = conv.stride, conv.padding, conv.dilation, False, conv.output_padding, conv.groups
    _, d_weight, _ = torch.ops.aten.convolution_backward(d_y, x, weight, None, *shape, [False, True, False])
    return [d_weight]


def _of_pointwise(weight: Tensor, x: Tensor, d_y: Tensor) -> Sequence[Tensor]:
    x, d_y = (each.permute(0, 2, 3, 1).flatten(0, 2) for each in (x, d_y))
    return [(d_y.T @ x).as_strided(weight.shape, weight.stride())]


def _of_linear(x: Tensor, d_y: Tensor) -> Sequence[Tensor]:
    rows = d_y.view(-1, d_y.shape[-1])
    d_weight = rows.T @ x.reshape(-1, x.shape[-1])
    if not kernels.available(rows):
        return d_weight, rows.sum(0)
    from models.detector.kernels.bias import sum_rows

    return d_weight, sum_rows(rows, rows.dtype)


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _second_stream(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    _stream(device).wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(_stream(device)):
        yield
