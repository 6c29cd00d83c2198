"""Looks at where a thread stands, a thousand times a second."""

import functools
import linecache
import os
import random
import re
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from stepbench.core.diagnosis import Samples, SourceLine, Stack
from stepbench.worker.imports import Checkout

_PERIOD = 0.001
# By default a busy thread keeps the interpreter for 5 ms, and would be found at its next operator.
_SWITCH_INTERVAL = 0.0001
_MOST_STACKS = 400
_RESUMED = re.compile(r"^(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)+$")

Place = tuple[str, str]
"""A phase and a module."""


class Sampler:
    """A context around the work of the thread that enters it."""

    def __init__(
        self, checkout: Checkout, place: Callable[[], Place], inside: FrameType | None = None
    ) -> None:
        """With `inside`, that frame's callers are left out."""
        self._inside = inside
        self._place = place
        self._seconds: dict[tuple[Place, tuple[str, ...]], float] = defaultdict(float)
        self._lines: dict[str, SourceLine] = {}
        self._count = 0
        self._done = threading.Event()
        self._own_name = functools.cache(functools.partial(own_name, checkout))

    def _sites(self, frame: FrameType | None) -> tuple[str, ...]:
        sites = []
        while frame and frame is not self._inside:
            code, line = frame.f_code, frame.f_lineno
            name = self._own_name(code.co_filename)
            if name and line:
                sites.append(f"{name}:{line}")
                if sites[-1] not in self._lines:
                    function = _RESUMED.sub(r"\1", getattr(code, "co_qualname", code.co_name))
                    text = linecache.getline(code.co_filename, line).strip()
                    self._lines[sites[-1]] = SourceLine(function.rpartition("<locals>.")[2], text[:200])
            frame = frame.f_back
        return tuple(reversed(sites))

    def _sample(self, thread: int) -> None:
        # At even intervals it would keep meeting the same place in a step of about that length.
        chance = random.Random(0)
        before = time.perf_counter()
        while not self._done.wait(chance.uniform(0, 2 * _PERIOD)):
            place = self._place()
            sites = self._sites(sys._current_frames().get(thread))
            now = time.perf_counter()
            self._seconds[place, sites] += now - before
            self._count += 1
            before = now

    def __enter__(self) -> "Sampler":
        self._usual_interval = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_INTERVAL)
        self._thread = threading.Thread(target=self._sample, args=[threading.get_ident()], daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        sys.setswitchinterval(self._usual_interval)

    def samples(self, seconds: float) -> Samples:
        """`seconds` is how long one step, or one batch, took."""
        total = sum(self._seconds.values())
        ranked = sorted(self._seconds.items(), key=lambda item: -item[1])
        kept = dict(ranked[:_MOST_STACKS])
        for ((phase, _), _), small in ranked[_MOST_STACKS:]:
            kept[(phase, ""), ()] = kept.get(((phase, ""), ()), 0) + small
        stacks = [Stack(*place, list(sites), spent / total) for (place, sites), spent in kept.items()]
        lines = {site: self._lines[site] for stack in stacks for site in stack.sites}
        return Samples(seconds, self._count, stacks, lines)


def own_name(checkout: Checkout, file: str) -> str | None:
    """A file's path in the repository, if it is the project's."""
    path = os.path.normpath(file)
    if not checkout.owns(path):
        return None
    return str(Path(path).relative_to(checkout.top))
