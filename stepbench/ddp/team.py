"""Several ranks as one ordinary benchmark, so that `run`, the gate and the history can measure them.

The benchmark's worker is rank 0. It starts the others, and has them take a step whenever it takes one.
"""

import dataclasses
import os
import pickle
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import torch
import torch.distributed as dist

from stepbench.core import project
from stepbench.core.declaration import Context, Step
from stepbench.core.side import Side
from stepbench.ddp import joining, link
from stepbench.ddp.helpers import Helpers
from stepbench.ddp.launch import Ranks
from stepbench.ddp.replica import Replica
from stepbench.worker.imports import Checkout
from stepbench.worker.suite_session import SuiteSession, seed_everything

SetUp = Callable[[Context[Any]], Step]

TIMEOUT = 60
_PATIENCE = 10
"""How many time-outs a set-up or one of the first two steps may take, as it may compile."""
_SLOWEST_STEPS = 10
"""A step may always take as long as this many of the slowest before it."""


class _Rank:
    """A step with no `parallel` makes its own collective calls."""

    step: Step
    replica: Replica | None = None

    def __init__(self, set_up: SetUp, ctx: Context[Any], meeting: link.Meeting) -> None:
        self._set_up = set_up
        self._meeting = meeting
        self._ctx = ctx
        if ctx.device.type == "cuda":
            torch.cuda.set_device(ctx.device)

    def join(self) -> None:
        ctx = self._ctx
        backend = joining.default_backend(ctx.device)
        joining.join(self._meeting.connect(), ctx.rank, self._meeting.world, ctx.device, backend)

    def set_up(self) -> None:
        seed_everything(self._ctx.seed)
        self.step = self._set_up(self._ctx)
        if self.step.parallel:
            self.replica = Replica(self.step, self._ctx)

    @property
    def items(self) -> float:
        if self.replica:
            return self.replica.items
        return self.step.items

    def run(self) -> object:
        if self.replica is None:
            return self.step.run()
        loss = self.replica.step()
        dist.all_reduce(loss)  # as a tensor: reading it would make this rank wait for its card
        return loss

    def metrics(self) -> dict[str, float | str]:
        found: dict[str, float | str] = {}
        if self.step.metrics:
            found.update(self.step.metrics())
        if self.replica:
            found["weight_spread"] = self.replica.verify()
        return found

    def close(self) -> None:
        if self.step.close:
            self.step.close()
        if dist.is_initialized():
            dist.destroy_process_group()


_this_helper: _Rank


def _become_helper(session: SuiteSession, rank: int, group: int, pickled: str) -> None:
    global _this_helper
    os.setpgid(0, group)  # the gate pauses a benchmark's process group between its turns
    set_up, contexts, meeting = pickle.loads(bytes.fromhex(pickled))
    link.Link(meeting, rank)  # which goes on posting this rank's signs of life
    _this_helper = _Rank(set_up, contexts[rank], meeting)


def _follow(session: SuiteSession, rank: int, action: str) -> None:
    """What it returns is dropped unread, as only rank 0's is reported."""
    getattr(_this_helper, action)()


def _devices(first: torch.device, world: int) -> list[torch.device]:
    if first.type != "cuda":
        return [first] * world
    start = first.index or 0
    return [torch.device("cuda", (start + rank) % torch.cuda.device_count()) for rank in range(world)]


def _own_project() -> project.Project:
    for finder in sys.meta_path:
        if isinstance(finder, Checkout):
            return finder.project
    return project.find()


def _launch_helpers(
    set_up: SetUp, contexts: list[Context[Any]], threads: int, meeting: link.Meeting
) -> Ranks:
    unmarked = [dataclasses.replace(ctx, mark=Context.mark) for ctx in contexts]
    pickled = pickle.dumps((set_up, unmarked, meeting)).hex()
    sides = {ctx.rank: Side(_own_project(), device=str(ctx.device), threads=threads) for ctx in contexts[1:]}
    ranks = Ranks(sides, meeting.connect())
    ranks.send(f"{__name__}:_become_helper", group=os.getpgrp(), pickled=pickled)
    return ranks


class _Team:
    """Has every rank do the same thing, within a time limit."""

    def __init__(self, first: _Rank, helpers: Helpers, timeout: float) -> None:
        self._first = first
        self._helpers = helpers
        self._timeout = timeout
        self._long_timeout = _PATIENCE * max(timeout, TIMEOUT)
        self._steps = 0
        self._slowest = 0.0

    def start(self) -> None:
        # Before rank 0 waits for the others to join, as nothing could end that wait if one had not started.
        self._helpers.alongside(lambda: None, "starting", self._long_timeout)
        self._do("join", "joining the other ranks")
        self._do("set_up", "setting up")

    def step(self) -> object:
        self._steps += 1
        limit = None
        if self._steps > 2:  # the second may compile or capture too
            limit = max(self._timeout, _SLOWEST_STEPS * self._slowest)
        start = time.monotonic()
        returned = self._do("run", f"in step {self._steps}", limit)
        if self._steps > 1:
            self._slowest = max(self._slowest, time.monotonic() - start)
        return returned

    def metrics(self) -> dict[str, float | str]:
        return self._do("metrics", "comparing the weights")

    def close(self) -> None:
        if self._helpers.stopped:
            self._first.close()
        else:
            self._do("close", "finishing")

    def _do(self, action: str, doing: str, limit: float | None = None) -> Any:
        self._helpers.send(f"{__name__}:_follow", action=action)
        return self._helpers.alongside(getattr(self._first, action), doing, limit or self._long_timeout)


def together(set_up: SetUp, ctx: Context[Any], shares: tuple[int, ...], timeout: float = TIMEOUT) -> Step:
    """The step of `set_up`, a module's function, on as many ranks as `shares`. GPU ranks take a card each.

    A rank that holds a step up for `timeout` seconds is named as hung.
    """
    world = len(shares)
    contexts = [
        dataclasses.replace(ctx, device=device, rank=rank, shares=shares)
        for rank, device in enumerate(_devices(ctx.device, world))
    ]
    threads = max(1, torch.get_num_threads() // world)
    torch.set_num_threads(threads)
    joining.prefer_loopback()
    with ExitStack() as stack:
        meeting = stack.enter_context(link.hosting(world))
        first = _Rank(set_up, contexts[0], meeting)
        ranks = stack.enter_context(closing(_launch_helpers(set_up, contexts, threads, meeting)))
        team = _Team(first, stack.enter_context(closing(Helpers(ranks))), timeout)
        team.start()
        stack.callback(team.close)
        close = stack.pop_all().close

    return Step(
        run=team.step,
        items=first.items,
        precision=first.step.precision,
        workload={**first.step.workload, "ranks": world},
        metrics=lambda: {"ranks": world, **team.metrics()},
        close=close,
    )
