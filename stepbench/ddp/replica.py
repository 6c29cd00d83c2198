"""One rank's copy of a step under DistributedDataParallel, or summing its own gradients."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from stepbench.core.declaration import Context, Parallel, Step
from stepbench.ddp.balance import Share
from stepbench.errors import BadInput, StepError
from stepbench.worker.suite_session import seed_everything
from stepbench.worker.timer import synchronize, time_call

_ALL_REDUCE_SAMPLES = 5
_LARGEST_PIECE = 32 << 20
"""Bytes of a gradient that are summed at once when it is timed alone, as the card may be nearly full."""


def parts(step: Step) -> Parallel:
    if not isinstance(step.parallel, Parallel):
        raise BadInput(
            "this step cannot run data-parallel: give it Step(parallel=stepbench.Parallel(...)), "
            "as docs/ddp.md shows"
        )
    return step.parallel


def gradient_bytes(module: torch.nn.Module) -> int:
    return sum(p.numel() * p.element_size() for p in module.parameters() if p.requires_grad)


def _spread_over_ranks(values: Tensor) -> float:
    if values.numel() == 0:
        return 0
    if values.is_complex():
        values = torch.view_as_real(values)
    values = values.flatten().to(torch.promote_types(values.dtype, torch.float32))
    # The maximum of the negated values is the minimum. A collective's maximum may drop a NaN.
    ends = torch.stack([values, -values]).nan_to_num_(math.inf, math.inf, math.inf)
    dist.all_reduce(ends, dist.ReduceOp.MAX)
    return ends.sum(0).max().item()


def _broadcast(weights: Tensor) -> None:
    first = weights.contiguous()
    dist.broadcast(first, 0)
    weights.copy_(first)


def _scalar(loss: object, whose: str) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise BadInput(f"{whose} must return its weighted loss, as a tensor")
    return loss.detach().reshape(())


class Brake:
    """Simulates a device that is `factor` times slower, by sleeping in proportion to the work done."""

    def __init__(self, factor: float, device: torch.device) -> None:
        self._factor = factor
        self._device = device
        self._since = 0.0

    def start(self) -> None:
        if self._factor != 1:
            synchronize(self._device)
            self._since = time.perf_counter()

    def pay(self) -> None:
        """For the work since `start`, or since the last payment."""
        if self._factor != 1:
            synchronize(self._device)
            time.sleep((self._factor - 1) * (time.perf_counter() - self._since))
            self._since = time.perf_counter()

    def run(self, work: Callable[[], object]) -> object:
        self.start()
        returned = work()
        self.pay()
        return returned


class Replica:
    """Needs the default process group. Every rank must make the same calls in the same order."""

    def __init__(
        self, step: Step, ctx: Context[Any], slowdown: float = 1, *, bf16_gradients: bool = False
    ) -> None:
        self._parts = parts(step)
        self._bf16_gradients = bf16_gradients
        self._device = ctx.device
        self._brake = Brake(slowdown, ctx.device)
        self.stamps: list[Any] = []
        self._rounds = 0
        self._odd_steps = 0
        own = [step.items, step.precision == "fp16", self._parts.join is not None]
        totals = torch.tensor(own, dtype=torch.float64, device=ctx.device)
        dist.all_reduce(totals)
        self.items, in_fp16, joining = totals.tolist()
        if 0 < joining < dist.get_world_size():
            raise BadInput(
                f"only {joining:g} of the ranks sum their own gradients (Parallel's join), in buckets that "
                "the others' DistributedDataParallel does not share: give all of them the same kind of step"
            )
        if 0 < in_fp16 < dist.get_world_size():
            raise BadInput(
                f"only {in_fp16:g} of the ranks run in fp16, whose scaled gradients cannot be added to the "
                "others': give all of them one precision, such as -u precision=fp16"
            )
        self.share = step.items / self.items
        # Gradients are summed, so a micro-batch weighs its share of all ranks' items.
        self._weights = [self.share * weight for weight in Share.of(ctx.options).weights]
        self._run = step.run
        self._started: list[torch.futures.Future[Tensor]] = []
        if self._parts.join:
            for parameter in self._parts.module.parameters():
                _broadcast(parameter.detach())
            self._brake.start()  # joining may make an exchange too
            self._parts.join(self._exchange, self.share)
        else:
            arguments = {"broadcast_buffers": False, **self._parts.ddp_arguments}
            self._wrapper = DistributedDataParallel(self._parts.module, **arguments)
            self._wrapper.register_comm_hook(None, self._sum)
        if ctx.rank:  # or dropout, and data drawn as the step runs, would be the same on every rank
            seed = int(np.random.SeedSequence([ctx.seed, ctx.rank]).generate_state(1)[0])
            seed_everything(seed)

    def step(self) -> Tensor:
        """One optimiser step. What the ranks return adds up to the loss of the joined batch."""
        self.stamps = []
        self._rounds = 0
        self._brake.start()
        with self._timing_own_collectives():
            loss = self._own_step() if self._parts.join else self._wrapped_step()
        self._brake.pay()
        return loss

    def _own_step(self) -> Tensor:
        loss = self._run()
        if not self._rounds or self._started:
            raise BadInput("after Parallel's join, run must give exchange each bucket, and mark the last")
        return _scalar(loss, "after Parallel's join, run")

    def _wrapped_step(self) -> Tensor:
        losses = []
        # Only a rank's last backward pass communicates, so the ranks' counts need not agree.
        for weight in self._weights[:-1]:
            with self._wrapper.no_sync():
                losses.append(self._accumulate(weight))
        losses.append(self._accumulate(self._weights[-1]))
        if self._rounds == 1:
            self._stamp()
        else:
            self._odd_steps += 1
            self.stamps = []
        self._brake.start()
        self._parts.update()
        return torch.stack(losses).sum()

    def _accumulate(self, weight: float) -> Tensor:
        return _scalar(self._parts.accumulate(self._wrapper, weight), "Parallel's accumulate")

    def _exchange(self, bucket: Tensor, last: bool) -> None:
        self._started.append(self._start_sum(bucket, last))
        if last:
            while self._started:
                self._started.pop().wait()
            self._stamp()
            self._brake.start()

    def _sum(self, state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        return self._start_sum(bucket.buffer(), bucket.is_last())

    def _start_sum(self, gradients: Tensor, last: bool) -> torch.futures.Future[Tensor]:
        self._brake.pay()
        if last:
            self._rounds += 1
            self._stamp()
        sent = gradients.to(self._sent_as(gradients))
        summed = dist.all_reduce(sent, async_op=True).get_future()
        if sent is gradients:
            return summed.then(lambda done: done.value()[0])
        return summed.then(lambda done: gradients.copy_(done.value()[0]))

    def _sent_as(self, tensor: Tensor) -> torch.dtype:
        if self._bf16_gradients and tensor.dtype == torch.float32:
            return torch.bfloat16
        return tensor.dtype

    def _trained(self) -> list[torch.nn.Parameter]:
        return [parameter for parameter in self._parts.module.parameters() if parameter.requires_grad]

    @property
    def sent_bytes(self) -> int:
        """The size of the gradient as it travels."""
        return sum(parameter.numel() * self._sent_as(parameter).itemsize for parameter in self._trained())

    def time_all_reduce(self) -> float | None:
        """The seconds that summing the gradient takes with nothing to hide behind. None for one rank."""
        if dist.get_world_size() == 1:
            return None
        dtype = self._sent_as(self._trained()[0])
        pieces = math.ceil(self.sent_bytes / _LARGEST_PIECE)
        piece = torch.zeros(self.sent_bytes // dtype.itemsize // pieces, dtype=dtype, device=self._device)

        def exchange() -> None:
            for _ in range(pieces):
                dist.all_reduce(piece)

        exchange()  # which also brings the ranks in step
        return statistics.median(time_call(exchange, self._device)[0] for _ in range(_ALL_REDUCE_SAMPLES))

    @contextmanager
    def _timing_own_collectives(self) -> Iterator[None]:
        """A criterion that averages counts over ranks waits for the others there, and that is not compute."""
        original = dist.all_reduce

        def timed(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("async_op") or torch.compiler.is_compiling():
                return original(tensor, *args, **kwargs)
            self._brake.pay()
            self._stamp()
            work = original(tensor, *args, **kwargs)
            self._stamp()
            self._brake.start()
            return work

        with mock.patch.object(dist, "all_reduce", timed):
            yield

    def _stamp(self) -> None:
        """On a GPU the host runs ahead, so the time that counts is the stream's."""
        if self._device.type == "cuda":
            self.stamps.append(torch.cuda.current_stream().record_event(torch.cuda.Event(True)))
        else:
            self.stamps.append(time.perf_counter())

    def exchange_seconds(self, stamps: list[Any]) -> list[float]:
        """For each exchange in a step's `stamps`, the time from having its part ready to having the sum."""
        pairs = zip(stamps[::2], stamps[1::2], strict=True)
        if self._device.type == "cuda":
            synchronize(self._device)
            return [ready.elapsed_time(done) / 1000 for ready, done in pairs]
        return [done - ready for ready, done in pairs]

    def check(self) -> tuple[float | None, str | None]:
        """The most that any weight differs between two ranks, and what makes the run void, if anything."""
        spread = 0.0
        worst = ""
        for name, parameter in self._parts.module.named_parameters():
            gap = _spread_over_ranks(parameter.detach())
            if gap > spread:
                spread = gap
                worst = name
        if spread == math.inf:
            return None, f"the parameter {worst} is not finite"
        advice = "accumulate must call the wrapper that it is given, once, and not the model or its blocks"
        if self._parts.join:
            advice = "every gradient must lie in a bucket that run gives to exchange"
        if spread:
            cause = advice
            if not (self._odd_steps or self._parts.join):
                cause = "something changes it apart from the summed gradients"
            return spread, f"the ranks' weights differ: weight_spread is {spread:.3g}, in {worst}; {cause}"
        if self._odd_steps:
            return spread, f"{self._odd_steps} step(s) did not have exactly one all-reduce round; {advice}"
        return spread, None

    def verify(self) -> float:
        spread, fault = self.check()
        if fault or spread is None:
            raise StepError(fault)
        return spread
