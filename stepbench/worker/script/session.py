"""The session of a training script, which begins at the end of its first step."""

import math
import os
import shlex
import sys
from collections.abc import Callable
from typing import Any

import torch

from stepbench.core.side import PREFIX_VARIABLE, Side
from stepbench.errors import BadInput
from stepbench.worker import compiling, outputs
from stepbench.worker.imports import Checkout
from stepbench.worker.process_settings import SettingsWatch
from stepbench.worker.script import settling
from stepbench.worker.script.boundaries import Boundaries
from stepbench.worker.script.opening import Opening
from stepbench.worker.script.ranks import split_the_model
from stepbench.worker.session import Session
from stepbench.worker.speed_ups.applying import Applied
from stepbench.worker.stepping import Steps, T

_MOST_TRIES = 8  # torch.compile gives a function up after as many recompiles
_RECOUNTS = 2  # one may meet the short batch that ends an epoch
_SAME_ITEMS = 0.01


class ScriptSession(Session):
    def __init__(
        self,
        side: Side,
        checkout: Checkout,
        settings: SettingsWatch,
        applied: Applied,
        *,
        device: torch.device,
        opening: Opening,
        boundaries: Boundaries,
        ranks: int,
        has_bystanders: Callable[[], bool],
        setup_seconds: float | None,
        first_step_seconds: float,
    ) -> None:
        super().__init__(side, checkout, settings, applied)
        self.steps_done = 1
        self._device = device
        self._opening = opening
        self._boundaries = boundaries
        self._ranks = ranks
        self._has_bystanders = has_bystanders
        self._start_times = {"setup_seconds": setup_seconds, "first_step_seconds": first_step_seconds}
        self._warnings: dict[str, None] = {}

    @property
    def device(self) -> torch.device:
        # An optimiser may be offloaded to the host while the card does the work.
        if self._device.type == "cpu" and torch.cuda.is_initialized() and torch.cuda.max_memory_allocated():
            return torch.device("cuda")
        return self._device

    def set_up(self) -> dict[str, Any]:
        if self.device.type not in ("cpu", "cuda"):
            raise BadInput(f"it trains on {self.device.type}, and only a CPU and CUDA can be timed")
        prefix = self.side.environment.get(PREFIX_VARIABLE, sys.prefix)
        if os.path.realpath(prefix) != os.path.realpath(sys.prefix):
            raise BadInput(f"its command trains on {sys.executable}, and not on {self.side.python}")
        self.checkout.prove()
        return self.facts() | {"options": {"command": shlex.join(self.side.script), **self.applied.options}}

    def set_up_with_marks(self, mark: Callable[[str], None]) -> dict[str, Any]:
        return self.set_up()

    def place(self) -> tuple[int, int]:
        """The measured process's id, and how many ranks there are."""
        return os.getpid(), self._ranks

    def start_times(self) -> dict[str, float | None]:
        return self._start_times

    def expect_end(self, last_step: int) -> None:
        self.last_step = last_step

    def _is_opening(self) -> bool:
        weights = self._opening.weights
        return self._opening.is_open or (weights is not None and weights.taken is None)

    def warm_up(self, steps: int | None = None) -> Steps[dict[str, Any]]:
        """Until the steps have settled, or `steps` of them; and in any case those that are watched."""
        seconds: list[float] = []
        since_compiling: list[float] = []

        def is_warm() -> bool:
            if steps is None:
                return settling.has_settled(since_compiling) or sum(seconds) > settling.LONGEST_SECONDS
            return len(seconds) >= steps

        # Of a script that ends early, half the steps are kept for timing.
        while self.steps_done + 1 <= self.last_step / 2 and (self._is_opening() or not is_warm()):
            graphs = compiling.count_graphs()
            step_seconds, _ = yield from self.advance()
            seconds.append(step_seconds)
            since_compiling.append(step_seconds)
            if compiling.count_graphs() > graphs:
                since_compiling = []
        self._opening.cut_short()
        if steps is None and not settling.has_settled(since_compiling) and math.isinf(self.last_step):
            self._warn(f"its steps had not settled after {len(seconds):,} steps of warm-up")
        losses = enumerate(self._opening.losses, 1)
        return self._work() | {
            **self._start_times,
            "warmup_seconds": seconds,
            "outputs": [outputs.checked(loss, number) for number, loss in losses],
            "settings": self.settings.read(),
        }

    def _work(self) -> dict[str, Any]:
        items = self._opening.items()
        if items is None:
            self._warn("no batch was seen to reach a model: `stepbench.step(items=N)` would give its size")
            return {"workload": {"ranks": self._ranks}}
        if self._ranks > 1 and not self._opening.declared_items and split_the_model():
            self._warn("its ranks share their batches: `stepbench.step(items=N)` would give each one's part")
            return {"workload": {"ranks": self._ranks}}
        if items.varies:
            self._warn("its batches vary in size, so the throughput rests on those of the first steps")
        workload = {"unit": items.unit, "items": items.count, "ranks": self._ranks}
        return {"unit": items.unit, "items": items.count, "workload": workload}

    def check_items(self) -> Steps[dict[str, Any]]:
        """Some scripts ramp their batch or their accumulation up, as Ultralytics does."""
        items = self._opening.items()
        if items is None or items.varies or self.steps_left < _RECOUNTS:
            return {}
        for _ in range(_RECOUNTS):
            growth = yield from self._opening.growth(self.counted_step, items.unit)
            if not growth or math.isclose(growth, 1, rel_tol=_SAME_ITEMS):
                return {}
        self._warn(
            f"a step's items have changed {growth:.3g}-fold since the first steps, so it has no throughput"
        )
        return {"items": None}

    def _warn(self, text: str) -> None:
        self._warnings[text] = None

    def watch_weights(self) -> None:
        """The opening has done so from before the first update."""

    def weight_movements(self) -> list[dict[str, Any]] | None:
        weights = self._opening.weights
        return weights.taken if weights else None

    def without_compiling(self, work: Callable[[], Steps[T]]) -> Steps[T]:
        """Scripts do compile late, for their first evaluation say. The steps are then timed again."""
        for _ in range(_MOST_TRIES):
            with self.compiles.watching() as causes:
                done = yield from work()
            if not causes or self.steps_left < 1:
                break
        if causes:
            self._warn(f"the time includes compiling: {causes[0]}")
        return done

    def summarize(self) -> dict[str, Any]:
        summary = super().summarize()
        fallback = self.compiles.fallback()
        if fallback:
            self._warn(fallback)
        if self._boundaries.changed_leader:
            self._warn("its first optimiser stopped updating, so one step holds many updates by another")
        if self._has_bystanders():
            self._warn("it trains in several processes that are not ranks, and only the first is measured")
        if not summary["imported"]:
            self._warn("it ran no Python file of the repository, so only its other files can differ")
        summary["warnings"] += self._warnings
        return summary
