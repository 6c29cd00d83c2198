"""Measures what the search asks for, a pair at a time, until it is content or the time is up."""

import dataclasses
import hashlib
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from stepbench import scratch
from stepbench.errors import BadInput
from stepbench.measure import Plan, blank
from stepbench.paired import Comparer, Comparison
from stepbench.recipe.evidence import Evidence, Question
from stepbench.recipe.menu import PLAIN, Combination, Menu
from stepbench.recipe.search import Search
from stepbench.side import Side

_PRECISION = 0.0025


def _side(menu: Menu, combination: Combination, caches: Path) -> Side:
    """With compile caches of its own, or its compile time would depend on what ran before it."""
    folder = caches / hashlib.sha256(repr(sorted(combination)).encode()).hexdigest()[:12]
    private = {
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }
    environment = {**menu.plain.environment, **private}
    return dataclasses.replace(menu.plain, options=menu.options(combination), environment=environment)


@contextmanager
def _until(deadline: float) -> Iterator[None]:
    """Ends the body at the deadline as Ctrl-C would, since a compile can take longer than any budget."""
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, min(max(deadline - time.monotonic(), 1e-3), 1e8))
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        if time.monotonic() < deadline:
            raise
    finally:
        signal.signal(signal.SIGALRM, previous)


def run(
    menu: Menu,
    evidence: Evidence,
    cap: int | None,
    plan: Plan,
    deadline: float,
    before_pair: Callable[[Question], None],
    after_pair: Callable[[Question], None],
) -> None:
    """`deadline` is on the clock of `time.monotonic`."""
    with scratch.folder() as caches:
        while (question := Search(menu, evidence, cap).next_question()) and time.monotonic() < deadline:
            base, head = (_side(menu, combination, caches) for combination in question)
            empty = Comparison(blank(base, menu.entry), blank(head, menu.entry))
            comparison = evidence.comparisons.setdefault(question, empty)
            before_pair(question)
            with _until(deadline):
                Comparer(base, head, comparison, plan, _PRECISION).add_pair()
            if failure := evidence.failure(PLAIN):
                raise BadInput(f"{menu.entry.name} fails with every switch off: {failure.reason}")
            after_pair(question)
