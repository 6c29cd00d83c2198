"""Rank 0's hold on the workers of the other ranks, when several ranks are one benchmark."""

import dataclasses
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist

from stepbench.ddp.blame import Answer, blame
from stepbench.ddp.joining import collectives_entered
from stepbench.ddp.launch import Age, Ranks
from stepbench.errors import StepError

T = TypeVar("T")

_WAKE = signal.SIGUSR2
_POLL_SECONDS = 0.5


@dataclass(eq=False)
class _Task:
    doing: str
    limit: float


class Helpers:
    """Ranks 1 and up. A thread watches them, since rank 0 may be waiting in a collective when one fails.

    Use it from the main thread alone.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.send = ranks.send
        self.stopped = False
        self._ranks = ranks
        self._task: _Task | None = None
        self._in_own_part = False
        self._cause: Answer | None = None
        self._stopping = threading.Lock()
        self._closed = threading.Event()
        self._previous_handler = signal.signal(_WAKE, self._wake)
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def close(self) -> None:
        self._closed.set()
        self._watcher.join()
        signal.signal(_WAKE, self._previous_handler)

    def alongside(self, own: Callable[[], T], doing: str, limit: float) -> T:
        """Do rank 0's part of what the helpers were sent.

        A rank that fails ends it at once, with its error, and one that hangs after `limit` seconds.
        """
        self._task = task = _Task(doing, limit)
        try:
            returned = self._own_part(own)
            self._ranks.wait()
        except RuntimeError:
            # A collective fails with a broken connection, and the cause is with the rank that left.
            self._ranks.settle()
            self._stop(task)
            self._raise_cause()
            raise
        except BaseException:
            self._stop(task)
            raise
        finally:
            self._task = None
        if self.stopped or self._ranks.failed:
            self._ranks.settle()
            self._stop(task)
            self._raise_cause()
        return returned

    def _own_part(self, own: Callable[[], T]) -> T:
        self._in_own_part = True
        try:
            return own()
        finally:
            self._in_own_part = False

    def _watch(self) -> None:
        age = Age()
        while not (self._closed.wait(_POLL_SECONDS) or self.stopped):
            self._ranks.refresh()
            task = self._task
            waited = age(task)
            if task is None:
                continue
            if self._ranks.failed:
                self._ranks.settle()
                self._stop(task)
            elif waited > task.limit:
                self._stop(task, f"no progress for {task.limit:.0f} s")
            # Rank 0 may be in a wait that the others' end does not cut short.
            if self._cause and self._in_own_part:
                signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)

    def _wake(self, *_: object) -> None:
        if self._in_own_part:
            self._raise_cause()

    def _blame(self, task: _Task, stall: str | None) -> Answer | None:
        own = Answer("done")
        if stall and self._in_own_part:
            own = Answer("stalled", stall, collectives=collectives_entered())
        answers = [own, *(launched.answer(stall) for launched in self._ranks.each.values())]
        return blame([dataclasses.replace(answer, doing=task.doing) for answer in answers])

    def _stop(self, task: _Task, stall: str | None = None) -> None:
        """End every collective that is under way: those of gloo when their peers go, NCCL's when told to."""
        with self._stopping:
            if self.stopped:
                return
            self._cause = self._blame(task, stall)
            if stall and not self._cause:  # all finished at the last moment
                return
            self.stopped = True
            self._ranks.kill()
            if dist.is_initialized() and dist.get_backend() == "nccl":
                dist.distributed_c10d._abort_process_group()

    def _raise_cause(self) -> None:
        if self._cause:
            raise StepError(self._cause.message) from None
