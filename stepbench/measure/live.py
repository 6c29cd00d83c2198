"""A side whose worker is running, and the result that is being filled in."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from stepbench.core.record import Result
from stepbench.core.side import Side
from stepbench.host.cpu import cores
from stepbench.process.launcher import AnyWorker
from stepbench.process.worker import WorkerError

MOST_STEPS = 5000  # of one worker, or microsecond steps would fill the record
SETTLING_SECONDS = 0.3
"""A lead-in in which a card's clock also settles under the step's load."""
_ON_ONE_THREAD = {"memory_in_use"}  # calls that start no thread pool, so workers can share cores for them


class Failed(Exception):
    def __init__(self, side: "LiveSide", error: WorkerError) -> None:
        self.side = side
        self.error = error


@dataclass(eq=False)
class LiveSide:
    side: Side
    result: Result
    worker: AnyWorker = field(init=False)
    pace: float = field(init=False)
    """About how many seconds a step takes, once it is warm."""
    has_helpers: bool = field(init=False)
    """Whether threads or processes, such as a loader's, work for the step."""
    uses_card: bool = field(init=False)
    """A step may be given a GPU and leave it idle, as a decoder on the host does."""

    @property
    def on_gpu(self) -> bool:
        return self.result.device.get("type") == "cuda"

    @property
    def pauses_freely(self) -> bool:
        """Whether it goes on after a pause as if there had been none, as no queue fills or empties."""
        return not (self.on_gpu or self.has_helpers)

    def receive(self) -> Any:
        try:
            return self.worker.receive()
        except WorkerError as error:
            raise Failed(self, error) from None

    def call(self, method: str, **arguments: object) -> Any:
        self.worker.send(method, **arguments)
        return self.receive()

    @contextmanager
    def awake(self) -> Iterator[None]:
        """While a side is paused, its loader and its spinning threads do not slow the others."""
        self.worker.group.resume()
        yield
        self.worker.group.pause()

    def note_warm_up(self, facts: dict[str, Any]) -> None:
        self.result.update(facts)
        self.pace = statistics.median(facts["warmup_seconds"] or [facts["first_step_seconds"]])
        self.has_helpers = self.call("has_threads") or self.worker.group.has_helpers()
        self.uses_card = self.on_gpu and (self.has_helpers or self.call("memory")["reserved"] > 0)

    def steps_in(self, seconds: float) -> int:
        return min(math.ceil(seconds / self.pace), MOST_STEPS)

    def take_turn(self, lead_in: int, **how: object) -> dict[str, Any]:
        """Time one stretch. `how` is as in the worker's `time_steps`."""
        if not self.on_gpu:
            lead_in = 0  # a CPU has no launch queue to fill
        with self.awake():
            turn: dict[str, Any] = self.call("time_steps", lead_in=lead_in, **how)
        self.pace = statistics.fmean(turn["seconds"])
        return turn


def would_share_cores(sides: Sequence[LiveSide]) -> bool:
    """Thread pools that share cores spin against each other, which can make a step take seconds."""
    return not sides[0].on_gpu and sum(live.result.threads or 1 for live in sides) > len(cores())


def ask_each(method: str, arguments: Mapping[LiveSide, Mapping[str, object]]) -> list[Any]:
    """Have paused sides do something that is not timed, at once where they can."""
    sides = list(arguments)
    in_turn = sides and method not in _ON_ONE_THREAD and would_share_cores(sides)
    batches = [[live] for live in sides] if in_turn else [sides]
    answers = []
    for batch in batches:
        for live in batch:
            live.worker.group.resume()
            live.worker.send(method, **arguments[live])
        answers += [live.receive() for live in batch]
        for live in batch:
            live.worker.group.pause()
    return answers


def ask_all(sides: Sequence[LiveSide], method: str, **arguments: object) -> list[Any]:
    return ask_each(method, dict.fromkeys(sides, arguments))


def close_all(sides: Sequence[LiveSide]) -> None:
    """Side by side, as a GPU's driver is slow to let go of each."""
    with ThreadPoolExecutor(max(len(sides), 1)) as pool:
        list(pool.map(lambda live: live.worker.close(), sides))


def summarize(sides: Sequence[LiveSide]) -> None:
    """Note what is known once the timed steps are done."""
    for method in ("check_items", "summarize"):
        for live, fields in zip(sides, ask_all(sides, method), strict=True):
            live.result.update(fields)
