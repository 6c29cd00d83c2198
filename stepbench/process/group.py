"""Child processes that cannot outlive their parent."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from typing import IO, Any, Protocol

import psutil

from stepbench.errors import Exit, Failure


class Process(Protocol):
    pid: int
    returncode: Any
    stdout: IO[Any] | None

    def kill(self) -> None: ...

    def poll(self) -> int | None: ...

    def wait(self, timeout: float | None = None) -> int: ...


class Processes:
    """A command's process and all that it starts."""

    process: Process

    @property
    def main_pid(self) -> int:
        """Of the one that takes the steps."""
        return self.process.pid

    def members(self) -> list[psutil.Process]:
        """The command's process and its descendants, as far as they still live."""
        if self.process.poll() is not None:
            return []
        try:
            first = psutil.Process(self.process.pid)
            return [first, *first.children(recursive=True)]
        except psutil.Error:
            return []

    def has_helpers(self) -> bool:
        """Whether it has children that may work for it. These two only sleep."""
        try:
            children = psutil.Process(self.main_pid).children(recursive=True)
        except psutil.Error:
            return False
        for child in children:
            with contextlib.suppress(psutil.Error):
                command = " ".join(child.cmdline())
                if command and "compile_worker" not in command and "resource_tracker" not in command:
                    return True
        return False

    def cpu_seconds(self) -> float:
        """Of all members, and of the children that they have waited for."""
        seconds = 0.0
        for member in self.members():
            with contextlib.suppress(psutil.Error):
                seconds += sum(member.cpu_times()[:4])
        return seconds

    def background_seconds(self) -> float:
        """CPU time outside the command's main thread."""
        try:
            threads = psutil.Process(self.main_pid).threads()
        except psutil.Error:
            return 0
        main = [thread for thread in threads if thread.id == self.main_pid]
        return self.cpu_seconds() - sum(thread.user_time + thread.system_time for thread in main)


class ProcessGroup(Processes):
    """A command and all that it starts, killed on `close` or when this process dies, however it dies.

    The group's leader is a shell that waits for a pipe from us to close and then kills the group.
    Unlike a parent-death signal this reaches grandchildren, and unlike a thread it needs no GIL.
    """

    def __init__(self, command: Sequence[str] | Callable[[int], Process], **popen: Any) -> None:
        """In place of a command, a function may start the process in the group whose id it is given."""
        self._guard = subprocess.Popen(
            "trap '' HUP TERM INT; read line; kill -KILL 0",
            shell=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            if callable(command):
                self.process = command(self._guard.pid)
            else:
                self.process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, process_group=self._guard.pid, **popen
                )
        except BaseException:
            self._guard.communicate()
            raise

    def pause(self) -> None:
        os.killpg(self._guard.pid, signal.SIGSTOP)
        os.kill(self._guard.pid, signal.SIGCONT)

    def resume(self) -> None:
        os.killpg(self._guard.pid, signal.SIGCONT)

    def close(self) -> None:
        if self._guard.returncode is not None:
            return
        members = self.members()  # some may have left the group
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        for member in members:
            with contextlib.suppress(psutil.Error):
                member.kill()
        self.process.wait()
        self._guard.communicate()


def die_with_parent() -> None:
    """For a process that someone else has started. Its own groups then die with it."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os._exit(Exit.ERROR)

    threading.Thread(target=watch, daemon=True).start()


def kind_of_death(returncode: int) -> Failure:
    return "killed" if returncode == -signal.SIGKILL else "crash"


def cause_of_death(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with code {returncode}"
    number = -returncode
    if number == signal.SIGKILL:
        return "was killed by SIGKILL (out of memory?)"
    names = {known.value: known.name for known in signal.Signals}
    name = names.get(number, f"signal {number}")
    return f"was killed by {name}"
