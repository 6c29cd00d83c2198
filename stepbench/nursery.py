"""Forks workers from one process that has imported torch and the harness, and nothing of any project."""

import ctypes
import json
import mmap
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import IO, Any

from stepbench.errors import BadInput
from stepbench.processes import ProcessGroup

_MESSAGE_BYTES = 1 << 20
_HUGE_PAGE = 2 << 20
_padding: list[mmap.mmap] = []


class Forked:
    """As much of `subprocess.Popen` as a worker needs. It is not our child, so its keeper reports on it."""

    def __init__(self, reports: socket.socket) -> None:
        self._reports, self._lock = reports, threading.Lock()
        self.returncode: int | None = None
        if (pid := int(reports.recv(32))) <= 1:  # an exit code: it died before it could give its id
            raise ValueError(pid)
        self.pid = pid
        self.stdout: IO[Any] | None = None

    def _ended(self, timeout: float | None) -> int | None:
        with self._lock:
            if self.returncode is None and select.select([self._reports], [], [], timeout)[0]:
                with self._reports:
                    self.returncode = int(self._reports.recv(32) or -signal.SIGKILL)
        return self.returncode

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)

    def poll(self) -> int | None:
        return self._ended(0)

    def wait(self, timeout: float | None = None) -> int:
        if (code := self._ended(timeout)) is None:
            raise subprocess.TimeoutExpired("worker", timeout or 0)
        return code


def _pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


class Nursery:
    """`command` is given a descriptor as its last argument, and must call `await_birth` with it."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._requests, theirs = _pair()
        with theirs:
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            descriptor = theirs.fileno()
            self._group = ProcessGroup(
                [*command, str(descriptor)], pass_fds=[descriptor], env=environment, **quiet
            )

    def fork(self, group: int, request: str, pipe: int, log: int) -> Forked:
        reports, theirs = _pair()
        try:
            with theirs:
                message = json.dumps([group, request]).encode()
                socket.send_fds(self._requests, [message], [pipe, log, theirs.fileno()])
            return Forked(reports)
        except (OSError, ValueError) as error:
            reports.close()
            raise BadInput("the process that starts the workers has died (out of memory?)") from error

    def close(self) -> None:
        self._group.close()
        self._requests.close()


def _shift_addresses() -> None:
    """A new process has its memory at random addresses. Forks would all have one layout, and a layout
    that happens to favour one commit would do so in every pair."""
    ctypes.CDLL(None).malloc(1 + secrets.randbelow(_HUGE_PAGE))
    _padding.append(mmap.mmap(-1, 1 + secrets.randbelow(_HUGE_PAGE)))


def await_birth(descriptor: int) -> tuple[int, str]:
    """Returns only in a new worker, with its pipe and its request."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for the keepers
    with socket.socket(fileno=descriptor) as requests:
        while True:
            message, descriptors, *_ = socket.recv_fds(requests, _MESSAGE_BYTES, 3)
            if not message:
                sys.exit()
            if not os.fork():
                break
            for received in descriptors:
                os.close(received)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    (group, request), (pipe, log, reports) = json.loads(message), descriptors
    if worker := os.fork():
        try:
            os.close(pipe)
            os.write(reports, b"%d" % os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))
        finally:
            os._exit(0)
    # In its group before anyone knows of it, so that pausing and killing cannot miss it.
    os.setpgid(0, group)
    os.write(reports, b"%d" % os.getpid())
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    os.close(log)
    os.close(reports)
    _shift_addresses()
    return pipe, request
