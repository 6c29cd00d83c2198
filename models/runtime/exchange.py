"""Sums gradients over data-parallel ranks while the backward pass goes on, in a recorded step too.

DistributedDataParallel does this from Python in every step, which a CUDA graph's replay leaves out.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from models.runtime.graphs import on_host

Exchange = Callable[[Tensor, bool], None]
"""Starts to sum a bucket of gradients over the ranks, in place. If told that it is the step's last bucket,
it also makes what follows wait for all of them."""

_ALIGNMENT = 8  # elements, for which foreach calls take their fast path


class AllReduce:
    """The `Exchange` of the default process group."""

    def __init__(self) -> None:
        self._started: list[dist.Work] = []

    def __call__(self, bucket: Tensor, last: bool) -> None:
        self._started.append(dist.all_reduce(bucket, async_op=True))
        while last and self._started:
            self._started.pop().wait()


def send(exchange: Exchange, bucket: Tensor, *, last: bool = False) -> None:
    on_host(functools.partial(exchange, bucket, last))


class _Bucket:
    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        sizes = [-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in parameters]
        self.flat = parameters[0].new_zeros(sum(sizes))
        parts = zip(self.flat.split(sizes), parameters, strict=True)
        self._homes = [part.as_strided(parameter.shape, parameter.stride()) for part, parameter in parts]

    @torch.no_grad()
    def gather(self) -> Tensor:
        """Move the gradients into `flat`. A parameter that this rank has not used counts as zero."""
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        torch._foreach_copy_(self._homes, gradients)
        for parameter, home in zip(self.parameters, self._homes, strict=True):
            parameter.grad = home
        return self.flat


class Buckets:
    """`groups` holds every parameter once, in the order in which the backward pass finishes with them."""

    def __init__(self, groups: Iterable[Iterable[Tensor]], exchange: Exchange) -> None:
        trained = ([parameter for parameter in group if parameter.requires_grad] for group in groups)
        self._buckets = [_Bucket(parameters) for parameters in trained if parameters]
        self._exchange = exchange

    @contextmanager
    def summing(self) -> Iterator[None]:
        """Around a step's last backward pass. Buckets leave in one order, which all ranks must share."""
        *early, last = self._buckets
        missing = {bucket: len(bucket.parameters) for bucket in early}

        def arrived(bucket: _Bucket, parameter: Tensor) -> None:
            missing[bucket] -= 1
            while early and not missing[early[0]]:
                send(self._exchange, early.pop(0).gather())

        with ExitStack() as hooks:
            for bucket in early:
                for parameter in bucket.parameters:
                    hook = parameter.register_post_accumulate_grad_hook(functools.partial(arrived, bucket))
                    hooks.callback(hook.remove)
            yield
        for bucket in early:
            send(self._exchange, bucket.gather())
        send(self._exchange, last.gather(), last=True)
