"""The parent's end of a script. To its callers the script never ends, as it is started again when it does."""

import math
from typing import Any, Self

from stepbench.core.side import Side
from stepbench.process.script_start import Ended, ScriptStart
from stepbench.process.tree import ProcessTree

FEWEST_STEPS = 4
# Some calls take each step that they are asked for twice, and one more in between.
_STEPS_TAKEN = {"count_syncs": 2, "stepbench.worker.stages:count_syncs": 2, "count_operators": 2}
_WITHOUT_A_COUNT = ("stages:trace_step", "stages:time_stages")


class ScriptWorker:
    def __init__(self, side: Side, timeout: float | None = None) -> None:
        self.side = side
        self.group = ProcessTree()
        self.last_step: float = math.inf
        """After which the script ends, once it has been seen to."""
        self._timeout = timeout
        self._start = ScriptStart(side, timeout, self.group)
        self._preparation: dict[str, dict[str, Any]] = {}
        """The calls that made it ready, which a new start gets too."""
        self._pending: tuple[str, dict[str, Any]] | None = None
        self._is_sent = False

    @property
    def longest_run(self) -> float:
        """The most steps that one call can be asked for."""
        if math.isinf(self.last_step):
            return math.inf
        return max(self.last_step // 4, 1)

    def call(self, method: str, /, **arguments: object) -> Any:
        self.send(method, **arguments)
        return self.receive()

    def send(self, method: str, /, **arguments: object) -> None:
        self._pending = method, arguments
        self._is_sent = math.isinf(self.last_step)
        if self._is_sent:
            self._start.send(method, **arguments)

    def receive(self) -> Any:
        assert self._pending
        method, arguments = self._pending
        while True:
            try:
                value = self._start.receive() if self._is_sent else self._within_its_length(method, arguments)
                break
            except Ended as ended:
                self.last_step = min(ended.steps, self.last_step - 1)
                if self.last_step < FEWEST_STEPS:
                    raise self._start.too_short(ended.steps, FEWEST_STEPS) from None
                self._is_sent = False
        if method.endswith(("set_up", "warm_up")):
            self._preparation[method] = arguments
        if method.endswith("set_up"):
            self._find_trainer()
        return value

    def _find_trainer(self) -> None:
        self.group.trainer, ranks = self._start.call("place")
        self.group.has_other_ranks = ranks > 1

    def _start_again(self) -> None:
        self._start.close()
        self._start = ScriptStart(self.side, self._timeout, self.group)
        self._start.call("expect_end", last_step=self.last_step)
        self._find_trainer()
        for method, arguments in self._preparation.items():
            self._start.call(method, **arguments)

    def _make_room(self, steps: float) -> None:
        has_ended = self.group.process.poll() is not None
        if has_ended or self.last_step - self._start.call("count_steps") < steps:
            self._start_again()

    def _within_its_length(self, method: str, arguments: dict[str, Any]) -> Any:
        if method == "time_steps":
            return self._time_in_pieces(arguments)
        needed: float = 0
        if method in _STEPS_TAKEN:
            arguments = arguments | {"steps": int(min(arguments.get("steps", 1), self.longest_run))}
            needed = _STEPS_TAKEN[method] * arguments["steps"] + 1
        elif method.endswith(_WITHOUT_A_COUNT):
            needed = 3
        elif method.endswith("diagnosing:diagnose"):
            needed = self.longest_run
        self._make_room(needed)
        return self._start.call(method, **arguments)

    def _time_in_pieces(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Steps beyond `at_least` are not worth more than one new start."""
        wanted = max(arguments["at_least"], arguments.get("at_most", 0))
        self._make_room(min(wanted, self.longest_run))
        timed: dict[str, Any] = self._start.call("time_steps", **arguments)
        while len(timed["seconds"]) < arguments["at_least"]:
            self._start_again()
            missing = arguments["at_least"] - len(timed["seconds"])
            more = self._start.call("time_steps", **arguments | {"at_least": missing, "at_most": 0})
            for name in ("seconds", "queued", "waited"):
                timed[name] += more[name]
        return timed

    def log(self, limit: int = 4000) -> str:
        return self._start.log(limit)

    def close(self) -> None:
        self._start.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
