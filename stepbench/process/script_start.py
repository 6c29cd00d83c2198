"""One start of a script's command, in a fresh copy of its side."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import time
from multiprocessing.connection import Connection

import psutil

from stepbench.core import steps
from stepbench.core.side import Side
from stepbench.errors import Failure
from stepbench.process import script_environment
from stepbench.process.group import cause_of_death, kind_of_death
from stepbench.process.keeper import SIGNALLED
from stepbench.process.log import Log, plain
from stepbench.process.tree import ProcessTree
from stepbench.process.worker import Worker, WorkerError, as_request, variables_of
from stepbench.source import workplace
from stepbench.source.notices import warn_once
from stepbench.worker.script.exchange import STACK_SIGNAL, Exchange, Request

_LINES_SHOWN = 12
_PATHS_SHOWN = 8
_EXIT_SECONDS = 20
_NO_HOOK = (
    "no Python was seen to start. It must be 3.10 or later, run on this machine and keep PYTHONPATH, "
    "which `python -I`, `-E`, a container and a job scheduler do not"
)
# Later starts may replace what the earlier ones wrote.
_created: set[str] = set()


class Ended(Exception):
    """The script came to its end, after `steps` steps."""

    def __init__(self, steps: int) -> None:
        self.steps = steps


class ScriptStart(Worker):
    group: ProcessTree

    def __init__(self, side: Side, timeout: float | None, tree: ProcessTree) -> None:
        self.group = tree
        super().__init__(side, timeout)

    def _start(self, fork_server: object) -> None:
        folder, project = self._resources.enter_context(workplace.fresh(self.side.project))
        side = dataclasses.replace(self.side, project=project)
        for name in ("exchange", "layers"):
            (folder / name).mkdir()
        self._exchange = exchange = Exchange(folder / "exchange")
        self._resources.callback(self._name_what_was_written)
        os.mkfifo(exchange.calls)
        os.mkfifo(exchange.replies)
        # Opened so, neither waits for the script, and the replies end only once it has come and gone.
        self._calls = self._resources.enter_context(Connection(os.open(exchange.calls, os.O_RDWR)))
        replies = os.open(exchange.replies, os.O_RDONLY | os.O_NONBLOCK)
        os.set_blocking(replies, True)
        self._replies = self._resources.enter_context(Connection(replies, writable=False))
        environment = script_environment.variables(side, variables_of(side), exchange)
        writable = [str(path) for path in (folder, *script_environment.caches(environment))]
        request = Request(as_request(side), time.monotonic(), writable, sorted(_created))
        exchange.request.write_text(json.dumps(dataclasses.asdict(request)))
        order = {
            "command": [*side.wrapper, *script_environment.command(side)],
            "folder": str(project.root / side.folder),
            "environment": environment,
            "writable": writable,
            "layers": str(folder / "layers"),
        }
        self.group.start(order, self._log.fileno())

    def send(self, method: str, /, **arguments: object) -> None:
        """Until the first call, the script goes only as far as its first use of a card."""
        if self._sent_at is None:
            self._exchange.release()
        super().send(method, **arguments)

    def _name_what_was_written(self) -> None:
        if not self._exchange.written.exists():
            return
        notes = [json.loads(line) for line in self._exchange.written.read_text().splitlines()]
        _created.update(path for path, is_new in notes if is_new)
        paths = sorted({path for path, _ in notes if os.path.isfile(path)})  # noqa: PTH113 (never raises)
        if len(paths) > _PATHS_SHOWN:
            paths[_PATHS_SHOWN:] = [f"and {len(paths) - _PATHS_SHOWN} more"]
        if paths:
            warn_once(
                f"this system cannot shield files, and the script wrote outside its copy: {', '.join(paths)}"
            )

    def _error(self, kind: Failure, cause: str) -> WorkerError:
        return WorkerError(kind, with_last_output(cause, self._log))

    def _progress(self) -> str:
        taken = self._exchange.steps_taken()
        return f"after step {taken:,}" if taken else "before its first step"

    def _timed_out(self) -> WorkerError:
        cause = f"the script timed out {self._progress()}, at {self._timeout:g} s (see --timeout)"
        if not self._exchange.hooked.exists():
            cause += f": {_NO_HOOK}"
        elif not self._exchange.steps_taken():
            cause += f". {steps.ADVICE}"
        error = self._error("timeout", cause)
        return WorkerError(error.kind, "\n".join([str(error), *self._where_it_stands()]))

    def _where_it_stands(self) -> list[str]:
        members = self.group.members()[1:]
        trainers = [member for member in members if member.pid == self.group.trainer] or members[-1:]
        self._log.clear()
        for trainer in trainers:
            with contextlib.suppress(psutil.Error):
                trainer.send_signal(STACK_SIGNAL)
                time.sleep(0.3)
        frames = [line.strip() for line in self._log.tail().splitlines() if line.startswith("  File ")]
        if not frames:
            return []
        return ["It stood at:", *(f"  {frame}" for frame in frames[: _LINES_SHOWN // 2])]

    def _death(self) -> Exception:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.group.process.wait(_EXIT_SECONDS)
        code = self.group.process.poll()  # none, if a wrapper has gone on to something else
        self.group.close()
        if self._exchange.failure.exists():
            kind, cause = json.loads(self._exchange.failure.read_bytes())
            return self._error(kind, f"the script failed {self._progress()}: {plain(cause)}")
        if code:
            if SIGNALLED < code < SIGNALLED + signal.NSIG:
                code = SIGNALLED - code
            return self._error(kind_of_death(code), f"the script {cause_of_death(code)} {self._progress()}")
        if self._exchange.steps_taken():
            return Ended(self._exchange.steps_taken())
        if not self._exchange.hooked.exists():
            return self._error("error", f"the script ended, and {_NO_HOOK}")
        cause = "the script ended and never stepped: no torch.optim optimiser made an update"
        return self._error("error", f"{cause}. {steps.ADVICE}")

    def too_short(self, taken: int, fewest: int) -> WorkerError:
        return self._error("error", f"the script ends after {taken} step(s), and timing needs {fewest}")

    def close(self, patience: float = 0) -> None:
        """A script is given no time, as it would only go on training."""
        self._resources.close()


def with_last_output(cause: str, log: Log) -> str:
    lines = log.last_lines(_LINES_SHOWN)
    if not lines:
        return f"{cause}. It printed nothing"
    return "\n".join([f"{cause}. Its last output:", *(f"  {line}" for line in lines)])
