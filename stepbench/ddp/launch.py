"""Starts the workers of ranks, and keeps track of how each is doing."""

import time
from collections.abc import Mapping
from concurrent import futures
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from stepbench.core.side import Side
from stepbench.ddp import link
from stepbench.ddp.blame import Answer
from stepbench.process.worker import Worker, WorkerError

_SILENT_SECONDS = 6 * link.BEAT_SECONDS
_LONGEST_GAP_SECONDS = 1


class Age:
    """How long a value has stayed the same, if asked often.

    A long gap counts as a short one, since a gate stops all the ranks for the other side's turn.
    """

    def __init__(self) -> None:
        self._value: object = None
        self._asked_at = time.monotonic()
        self.seconds = 0.0

    def __call__(self, value: object) -> float:
        now = time.monotonic()
        self.seconds += min(now - self._asked_at, _LONGEST_GAP_SECONDS)
        self._asked_at = now
        if value != self._value:
            self._value = value
            self.seconds = 0
        return self.seconds


class Launched:
    """One rank's worker, its latest call, and the state that it last posted."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.call: futures.Future[Any] = futures.Future()
        self.state: dict[str, Any] = link.FIRST_STATE
        self.in_task = Age()
        self.silence = Age()

    @property
    def failed(self) -> bool:
        return self.call.done() and self.call.exception() is not None

    def answer(self, stall: str | None) -> Answer:
        """`stall` says how a time limit was passed, if one was."""
        kind, message, details = "running", "", ""
        if self.call.done():
            try:
                self.call.result()
                return Answer("done")
            except WorkerError as error:
                kind, message, details = error.kind, str(error), error.details
        elif stall:
            kind, message = "stalled", stall
        facts = {name: self.state[name] for name in ("doing", "idle", "collectives")}
        silent = self.silence.seconds > _SILENT_SECONDS
        return Answer(kind, message, details or self.worker.log(), silent=silent, **facts)


class Ranks:
    """A worker for each of `sides`, by rank. A thread listens to each, so any failure shows at once."""

    def __init__(self, sides: Mapping[int, Side], store: dist.Store) -> None:
        self._store = store
        with ExitStack() as stack:
            self.each = {rank: Launched(stack.enter_context(Worker(side))) for rank, side in sides.items()}
            self._listeners = stack.enter_context(futures.ThreadPoolExecutor(max(len(sides), 1)))
            stack.callback(self._kill_the_busy)
            self.close = stack.pop_all().close

    def send(self, method: str, /, **arguments: object) -> None:
        """Each gets its `rank` too."""
        for rank, launched in self.each.items():
            launched.worker.send(method, rank=rank, **arguments)
            launched.call = self._listeners.submit(launched.worker.receive)

    @property
    def failed(self) -> bool:
        return any(launched.failed for launched in self.each.values())

    def _calls(self) -> list[futures.Future[Any]]:
        return [launched.call for launched in self.each.values()]

    def wait(self, seconds: float | None = None) -> bool:
        """Whether all have finished their calls. It returns as soon as one fails."""
        return not futures.wait(self._calls(), seconds, futures.FIRST_EXCEPTION).not_done

    def settle(self) -> None:
        """The first to fail may have been brought down by another's crash, so give that time to show."""
        futures.wait(self._calls(), 1)

    def refresh(self) -> None:
        for rank, launched in self.each.items():
            launched.state = link.read(self._store, f"state/{rank}") or launched.state
            launched.in_task(launched.state["task"])
            launched.silence(launched.state.get("beat"))

    def kill(self) -> None:
        for launched in self.each.values():
            launched.worker.group.process.kill()

    def _kill_the_busy(self) -> None:
        for launched in self.each.values():
            if not launched.call.done():
                launched.worker.group.process.kill()
