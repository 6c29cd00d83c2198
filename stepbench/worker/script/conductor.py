"""Holds a script at the end of a step until the parent asks for another."""

import math
import numbers
import os
import sys
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from stepbench.core import steps
from stepbench.core.side import Side
from stepbench.errors import BadInput, StepError
from stepbench.worker.calls import answer, error_reply
from stepbench.worker.compiling import untraced
from stepbench.worker.imports import Checkout
from stepbench.worker.process_settings import SettingsWatch
from stepbench.worker.script import failures, ranks
from stepbench.worker.script.boundaries import Boundaries, is_capturing
from stepbench.worker.script.exchange import Exchange
from stepbench.worker.script.inputs import Size
from stepbench.worker.script.opening import Opening
from stepbench.worker.script.session import ScriptSession
from stepbench.worker.speed_ups.applying import Applied
from stepbench.worker.stepping import Steps
from stepbench.worker.timer import synchronize
from stepbench.worker.variables import VariableWatch
from stepbench.worker.weights import Weights

_MOST_PASSES_A_STEP = 2048
_PASSES_TO_SEE_OWN_UPDATES = 32


class Conductor:
    """Every process that imports torch has one. The first to end a step, or its rank 0, is measured."""

    def __init__(
        self, side: Side, exchange: Exchange, checkout: Checkout, variables: VariableWatch, started: float
    ) -> None:
        self._side = side
        self._exchange = exchange
        self._checkout = checkout
        self._started = started
        self._settings = SettingsWatch(variables)
        self._applied = Applied(side, checkout)
        self._opening = Opening(self._after_backward)
        self.boundaries = Boundaries(self._before_update, self._after_update, self._after_other_update)
        self._steps = 0
        self._passes = 0
        self._early_weights: Weights | None = None
        self._is_declared = False
        """Whether the script calls `stepbench.step`, which then overrules its optimisers."""
        self._is_bystander = False
        self._steps_file = -1
        self._descriptors: list[int] = []
        self._answering: Steps[None] | None = None
        self._followers: ranks.Followers | None = None
        self._follower: ranks.Follower | None = None

    def install(self) -> None:
        self._opening.install()
        self.boundaries.install()
        self._applied.install()
        steps.listeners.append(untraced(self._on_declared_step))
        # A script tunes its kernels on the way to its first step, so it waits for its turn on the card.
        torch.cuda._lazy_call(self._exchange.hold)
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        """A loader's worker must not keep the line open when the trainer has died."""
        self._opening.batches.end()
        if self._steps:
            self._is_bystander = True
        if self._descriptors:
            nowhere = os.open(os.devnull, os.O_RDWR)
            for descriptor in self._descriptors:
                os.dup2(nowhere, descriptor, inheritable=False)
            os.close(nowhere)

    def _give_up(self, error: Exception) -> NoReturn:
        """Raised into the script, the error might be caught."""
        if not isinstance(error, BadInput | StepError):
            traceback.print_exception(error)
        failures.leave(self._exchange, self._checkout, error)
        sys.stderr.flush()
        os._exit(1)

    def _after_backward(self) -> None:
        self._passes += 1
        self.boundaries.after_backward()  # which follows later passes itself, once it needs to
        if self._is_bystander:
            return
        if self._passes > _MOST_PASSES_A_STEP or self._updates_its_own_weights():
            cause = f"no torch.optim optimiser made an update in {self._passes - 1:,} backward passes"
            self._give_up(StepError(f"it never steps: {cause}. {steps.ADVICE}"))

    def _updates_its_own_weights(self) -> bool:
        """Such a loop is told so early, as the most passes of a real model take many minutes."""
        if self._steps:
            return False
        if self._passes == _PASSES_TO_SEE_OWN_UPDATES:
            self._early_weights = Weights()
        if self._early_weights is None or self._passes <= 2 * _PASSES_TO_SEE_OWN_UPDATES:
            return False
        weights, self._early_weights = self._early_weights, None
        return not weights.has_optimiser and weights.have_moved()

    def _before_update(self) -> None:
        if not (self._is_declared or self._is_bystander):
            self._opening.before_update()

    def _after_update(self, parameter: torch.Tensor) -> None:
        if not self._is_declared:
            self._end_step(parameter.device, loss=None)

    def _after_other_update(self) -> None:
        if self._opening.batches.is_open and not self._is_declared:
            self._opening.batches.begin()

    def _on_declared_step(self, loss: object, items: Any) -> None:
        if self._is_bystander or is_capturing():
            return
        was_ended_by_an_update = self._steps > 0 and not self._is_declared
        self._is_declared = True
        self._opening.before_update()
        if was_ended_by_an_update:
            return
        if items is not None and (self._opening.is_open or self._opening.batches.is_open):
            if not (isinstance(items, numbers.Real) and 0 < float(items) < math.inf):
                self._give_up(BadInput(f"stepbench.step's items must be a positive number, not {items!r}"))
            self._opening.declare(float(items))
        uses_card = torch.cuda.is_initialized()
        self._end_step(torch.device("cuda" if uses_card else "cpu"), loss)

    def _end_step(self, device: torch.device, loss: object) -> None:
        if self._is_bystander:
            return
        self._steps += 1
        self._passes = 0
        try:
            if self._steps == 1:
                self._take_a_part(device)
            if self._opening.is_open:
                self._share_size(self._opening.end_step(loss))
            self._hold(loss)
        except Exception as error:
            self._give_up(error)
        if self._opening.is_open:
            self._opening.batches.begin()

    def _take_a_part(self, device: torch.device) -> None:
        rank, count = ranks.place()
        if rank:
            self._follower = ranks.Follower(self._exchange.folder, rank)
            return
        try:
            self._steps_file = os.open(self._exchange.steps, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        except FileExistsError:
            self._is_bystander = True
            self._exchange.bystander.touch()
            self._opening.close()
            return
        synchronize(device)
        self._followers = ranks.Followers(self._exchange.folder, count)
        set_up_at = self._opening.set_up_at
        session = ScriptSession(
            self._side,
            self._checkout,
            self._settings,
            self._applied,
            device=device,
            opening=self._opening,
            boundaries=self.boundaries,
            ranks=count,
            has_bystanders=self._exchange.bystander.exists,
            setup_seconds=self._seconds_until(set_up_at) if set_up_at else None,
            first_step_seconds=self._seconds_until(time.monotonic()),
        )
        self._answering = self._answer(session)

    def _seconds_until(self, moment: float) -> float:
        return moment - self._started - self._exchange.seconds_held(before=moment)

    def _share_size(self, size: Size | None) -> None:
        declared = self._opening.declared_items
        if self._follower:
            self._follower.report({"size": size, "declared": declared[-1:]})
        if not self._followers:
            return
        reports = self._followers.gather()
        sizes = [size, *(report["size"] for report in reports)]
        if all(sizes):
            samples, tokens = zip(*sizes, strict=True)
            self._opening.sizes.append((sum(samples), sum(tokens)))
        if declared:
            declared[-1] += sum(count for report in reports for count in report["declared"])

    def _hold(self, loss: Any) -> None:
        if self._follower:
            self._follower.wait()
        if self._answering and self._followers:
            os.pwrite(self._steps_file, b"%d" % self._steps, 0)
            self._answering.send(loss if self._steps > 1 else None)
            self._followers.go_on()

    def _answer(self, session: ScriptSession) -> Steps[None]:
        calls = Connection(os.open(self._exchange.calls, os.O_RDONLY), writable=False)
        replies = Connection(os.open(self._exchange.replies, os.O_WRONLY), readable=False)
        self._descriptors = [calls.fileno(), replies.fileno()]
        while True:
            call = calls.recv_bytes()
            try:
                reply = yield from answer(session, call)
            except Exception as error:
                reply = error_reply(error)
            replies.send_bytes(reply)
