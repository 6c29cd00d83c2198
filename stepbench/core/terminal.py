"""Printing. Everything goes through here as plain text, never as markup or escape codes."""

import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Self

import rich.box
import rich.progress
from rich.console import Console
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

_SILENT_SECONDS = 30
_last_spoke = time.monotonic()


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader that has left, as `head` does, must not cost the record or change the exit code."""
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), self.file.fileno())


def _spoke() -> None:
    global _last_spoke
    _last_spoke = time.monotonic()


def show_life(state: Callable[[], str]) -> None:
    """Call it often. A log has no progress bar, and CI ends a job that is silent for long."""
    if time.monotonic() - _last_spoke < _SILENT_SECONDS:
        return
    _spoke()
    console = _Console(stderr=True)
    if not console.is_terminal:
        console.print(Text(printable(state())), soft_wrap=True)


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def say(text: str, style: str = "") -> None:
    _spoke()
    _Console().print(Text(printable(text), style), soft_wrap=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, left: int = 1) -> None:
    """The first `left` columns are text and the rest figures. No figure is ever cut short to fit."""
    grid = Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index, title in enumerate(header):
        if index < left:
            grid.add_column(Text(title), justify="left")
        else:
            grid.add_column(Text(title), justify="right")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    console = _Console()
    needed = Measurement.get(console, console.options.update_width(10_000), grid).maximum
    _Console(width=max(console.width, needed)).print(grid)


class Progress:
    """Bars on a terminal, and a line for each finished task anywhere. Both go to standard error."""

    def __init__(self, total: int, phases: Sequence[str] = ()) -> None:
        self._console = _Console(stderr=True)
        self._phases = phases
        self._name = ""
        self._bars = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=24),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,  # drawing competes with the worker for a core
            disable=not self._console.is_terminal,
        )
        self._overall = self._bars.add_task("", total=total)
        self._current = self._bars.add_task("", total=len(phases) or None)

    def start(self, name: str) -> None:
        self._name = printable(name)
        self._bars.reset(self._current, description=self._name)

    def phase(self, phase: str) -> None:
        done = self._phases.index(phase) if phase in self._phases else None
        self._bars.update(self._current, description=f"{self._name}: {printable(phase)}", completed=done)

    def say(self, text: str) -> None:
        if text:
            _spoke()
            self._console.print(Text(printable(text.rstrip())), soft_wrap=True)

    def finish(self, outcome: str) -> None:
        self._bars.advance(self._overall)
        self.say(f"{self._name}: {outcome}")

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()
