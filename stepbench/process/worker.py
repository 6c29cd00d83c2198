"""The parent's end of a worker: the fresh process in which one side runs."""

import contextlib
import dataclasses
import json
import math
import os
import subprocess
import sys
import time
from multiprocessing import Pipe
from typing import Any, Self

from stepbench.core import terminal
from stepbench.core.project import HARNESS
from stepbench.core.side import Side
from stepbench.errors import Failure
from stepbench.process.fork_server import ForkServer
from stepbench.process.group import ProcessGroup, cause_of_death, kind_of_death
from stepbench.process.log import Log
from stepbench.process.tree import ProcessTree

# The worker runs this very harness, whatever its checkout holds: both sides of a comparison need one timer.
_BOOT = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("stepbench", sys.argv[1])
sys.modules["stepbench"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["stepbench"])
from stepbench.worker.serve import serve
serve(int(sys.argv[2]), *sys.argv[3:])
"""
# glibc tunes these thresholds from a process's first allocations, and whether it then hands a step's
# tensors back to the kernel each time is a lottery worth 20% on a CPU. Fixed, it keeps what was freed.
MALLOC = f"glibc.malloc.mmap_threshold={32 << 20}:glibc.malloc.trim_threshold={64 << 30}"
_UNLESS_SET = {
    "PYTHONHASHSEED": "0",
    "TORCH_FR_BUFFER_SIZE": "4",  # torch's record of its last 2,000 collectives would look like a leak
}


def _command(side: Side) -> list[str]:
    python = side.python or sys.executable
    return [*side.wrapper, python, "-P", "-c", _BOOT, str(HARNESS / "__init__.py")]


def variables_of(side: Side) -> dict[str, str]:
    environment = {**_UNLESS_SET, **os.environ, "PYTHONUNBUFFERED": "1", **side.environment}
    if side.threads is not None:
        environment |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(side.threads))
    return environment


def _environment(side: Side) -> dict[str, str]:
    return {"GLIBC_TUNABLES": MALLOC, **variables_of(side)}


def as_request(side: Side) -> str:
    return json.dumps(dataclasses.asdict(side), default=str)


def fork_server_for(side: Side) -> ForkServer:
    """For sides that differ from this one in nothing that Python or torch reads as it starts."""
    return ForkServer.of_command(_command(side), _environment(side))


class WorkerError(Exception):
    """A worker could not do what was asked."""

    def __init__(self, kind: Failure, message: str, details: str = "") -> None:
        super().__init__(message)
        self.kind, self.details = kind, details


class Worker:
    """A fresh process for one side. `timeout` bounds the time that it takes over all its calls."""

    group: ProcessGroup | ProcessTree
    last_step = math.inf
    longest_run = math.inf
    """The most steps that one call can be asked for."""

    def __init__(
        self, side: Side, timeout: float | None = None, fork_server: ForkServer | None = None
    ) -> None:
        self.side, self._timeout = side, timeout
        self._sent_at: float | None = None
        self._busy_seconds = 0.0
        with contextlib.ExitStack() as self._resources:
            self._log = self._resources.enter_context(contextlib.closing(Log()))
            self._start(fork_server)
            self._resources.callback(self.group.close)
            self._resources = self._resources.pop_all()

    def _start(self, fork_server: ForkServer | None) -> None:
        ours, theirs = Pipe()
        self._calls = self._replies = self._resources.enter_context(ours)
        request, pipe, log = as_request(self.side), theirs.fileno(), self._log.fileno()
        with theirs:
            if fork_server:
                self.group = ProcessGroup(lambda group: fork_server.fork(group, request, pipe, log))
            else:
                self.group = ProcessGroup(
                    [*_command(self.side), str(pipe), request],
                    pass_fds=[pipe],
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    env=_environment(self.side),
                )

    def call(self, method: str, /, **arguments: object) -> Any:
        """Run a method of the worker's session, or a `"module:function"` that takes the session."""
        self.send(method, **arguments)
        return self.receive()

    def send(self, method: str, /, **arguments: object) -> None:
        self._sent_at = time.monotonic()
        with contextlib.suppress(OSError):  # `receive` says how it died
            self._calls.send_bytes(json.dumps([method, arguments]).encode())

    def _wait_for_reply(self) -> None:
        # A child of the worker can hold the pipe open, so silence does not prove that the worker lives.
        sent_at = self._sent_at or time.monotonic()
        terminal.show_life(self._state)
        while not self._replies.poll(0.5):
            if self.group.process.poll() is not None:
                raise self._death()
            self._check_time(time.monotonic() - sent_at)
            terminal.show_life(self._state)
        self._busy_seconds += time.monotonic() - sent_at
        self._check_time(0)

    def receive(self) -> Any:
        if not self._replies.poll(0):  # else it may have lain there while another worker was waited for
            self._wait_for_reply()
        try:
            reply = json.loads(self._replies.recv_bytes())
        except (EOFError, OSError):
            raise self._death() from None
        if "error" in reply:
            raise WorkerError(*reply["error"])
        return reply["value"]

    def _state(self) -> str:
        printed = [f", which last printed: {line}" for line in self._log.last_lines(1, width=100)]
        return "".join([f"still running {self.side.name or 'a worker'}", *printed])

    def _check_time(self, this_call: float) -> None:
        if self._timeout and self._busy_seconds + this_call > self._timeout:
            error = self._timed_out()
            self.group.close()
            raise error

    def _timed_out(self) -> WorkerError:
        return WorkerError("timeout", f"timed out after {self._timeout:g} s (see --timeout)", self.log())

    def _death(self) -> Exception:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.group.process.wait(5)
        self.group.close()
        code = self.group.process.returncode
        return WorkerError(kind_of_death(code), f"the worker {cause_of_death(code)}", self.log())

    def log(self, limit: int = 4000) -> str:
        """The last `limit` bytes that the worker printed."""
        return self._log.tail(limit)

    def close(self, patience: float = 10) -> None:
        """Give the step `patience` seconds to clean up, then kill whatever is left."""
        with self._resources:
            if self._sent_at and self.group.process.poll() is None:
                self.group.resume()
                self.send("close")
                self._replies.poll(patience)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(patience=1 if kind is KeyboardInterrupt else 10)
