"""Starts workers as forks where it can, since importing libraries is most of a short worker's life."""

import dataclasses
import itertools
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing

from stepbench.core.side import Side
from stepbench.process.fork_server import ForkServer
from stepbench.process.script_worker import ScriptWorker
from stepbench.process.worker import Worker, fork_server_for

# Read as Python or torch starts, so they cannot be set in a fork.
READ_AT_START = ("GLIBC_TUNABLES", "OMP_", "MKL_", "OPENBLAS_", "KMP_")


AnyWorker = Worker | ScriptWorker


def start_worker(side: Side, timeout: float | None, fork_server: ForkServer | None = None) -> AnyWorker:
    if side.script:
        return ScriptWorker(side, timeout)
    return Worker(side, timeout, fork_server)


def _kind(side: Side) -> tuple[object, ...]:
    variables = [item for item in side.environment.items() if item[0].startswith(READ_AT_START)]
    return side.python, side.threads, *sorted(variables)


class Launcher(ExitStack):
    """Sides that are compared come from one server: whatever speed of its own a server has would
    otherwise be in every pair alike, and pass for a difference."""

    def __init__(self, *, forks: bool = True) -> None:
        super().__init__()
        self._forks = forks and sys.platform == "linux"
        self._servers: dict[object, ForkServer] = {}
        self._preloaded: dict[tuple[str, object], ForkServer] = {}

    def server(self, side: Side) -> ForkServer | None:
        """Asking early lets it import torch while other things are done."""
        if not self._forks or side.wrapper or side.script:
            return None
        if _kind(side) not in self._servers:
            common = {name: text for name, text in side.environment.items() if name.startswith(READ_AT_START)}
            server = fork_server_for(dataclasses.replace(side, environment=common))
            self._servers[_kind(side)] = self.enter_context(closing(server))
        return self._servers[_kind(side)]

    def start(self, sides: Sequence[Side], timeout: float | None) -> list[AnyWorker]:
        """A worker for each side. The caller closes them."""
        server = None
        if len({_kind(side) for side in sides}) == 1:
            server = self._preloaded.get((sides[0].name, _kind(sides[0])))
            if not (server and server.is_ready()):
                server = self.server(sides[0])
        with ExitStack() as started:
            workers = []
            for side in sides:
                workers.append(start_worker(side, timeout, server))
                started.enter_context(workers[-1])
            started.pop_all()
        return workers

    def preload(self, sides: Sequence[Side], imports: Sequence[dict[str, list[str]]]) -> None:
        """Let later workers of these sides start with the libraries that all of them imported alike."""
        keys = {(side.name, _kind(side)) for side in sides}
        if keys & self._preloaded.keys() or len({_kind(side) for side in sides}) > 1:
            return
        in_step = zip(*(each["libraries"] for each in imports), strict=False)
        libraries = [names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, in_step)]
        own_packages = sorted({name for each in imports for name in each["own_packages"]})
        server = self.server(sides[0])
        if server and libraries:
            preloaded = server.preloaded(libraries, own_packages, on_gpu=sides[0].device != "cpu")
            self.enter_context(closing(preloaded))
            self._preloaded |= dict.fromkeys(keys, preloaded)

    def preloads(self, side: Side) -> bool:
        server = self._preloaded.get((side.name, _kind(side)))
        return bool(server and server.is_ready())

    def stop_preloading(self, side: Side) -> bool:
        """True if its workers had been starting with libraries, which may then be why one failed."""
        if not self.preloads(side):
            return False
        self._preloaded[side.name, _kind(side)].close()
        return True
