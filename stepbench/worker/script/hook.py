"""Prepares a Python process for the case that it trains. It leaves importing torch to the script."""

import faulthandler
import functools
import importlib.util
import os
import random
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from stepbench.core import oldest_torch
from stepbench.worker.calls import read_side
from stepbench.worker.imports import Checkout
from stepbench.worker.script import failures, ports
from stepbench.worker.script.exchange import STACK_SIGNAL, UNSHIELDED, Exchange
from stepbench.worker.script.writes import WriteGuard
from stepbench.worker.variables import VariableWatch

# The module, class and method that update the weights in a framework with optimisers of its own.
_OTHER_OPTIMISERS = (
    ("fastai.optimizer", "Optimizer", "step"),
    ("keras.src.backend.torch.optimizers.torch_optimizer", "TorchOptimizer", "apply"),
)


class AfterImport:
    """An import finder that calls a function on a module as soon as it has been loaded."""

    def __init__(self) -> None:
        self.actions: dict[str, Callable[[Any], object]] = {}
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.actions or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec and spec.loader:
            self._follow(name, spec.loader)
        return spec

    def _follow(self, name: str, loader: Any) -> None:
        load = loader.exec_module

        def load_and_act(module: ModuleType) -> None:
            load(module)
            if module.__name__ == name and name in self.actions:
                self.actions.pop(name)(module)

        loader.exec_module = load_and_act


def install(folder: Path) -> None:
    exchange = Exchange(folder)
    exchange.hooked.touch()
    request = exchange.read_request()
    side = read_side(request.side)
    checkout = Checkout(side.project)
    checkout.redirect_imports()
    variables = VariableWatch(checkout)
    failures.report_to(exchange, checkout)
    faulthandler.register(STACK_SIGNAL, all_threads=False)
    # Ranks with one seed would all draw the same batch.
    seed = side.seed + int(os.environ.get("RANK", "0"))
    random.seed(seed)
    after_import = AfterImport()
    guard = None
    if UNSHIELDED in os.environ:
        guard = WriteGuard(exchange, request, checkout.top)
        after_import.actions["safetensors.torch"] = lambda module: guard.cover(
            module, "save_file", "filename"
        )

    conductor: Any = None

    def on_torch(torch: ModuleType) -> None:
        oldest_torch.require(torch.__version__, sys.executable)
        from stepbench.worker.script.conductor import Conductor

        nonlocal conductor
        torch.manual_seed(seed)
        ports.keep_private(exchange, torch)
        if guard:
            guard.cover(torch, "save", "f")
        conductor = Conductor(side, exchange, checkout, variables, request.started)
        conductor.install()

    def on_optimiser(owner: str, method: str, module: ModuleType) -> None:
        if conductor and hasattr(module, owner):
            conductor.boundaries.follow_optimiser(getattr(module, owner), method)

    for name, owner, method in _OTHER_OPTIMISERS:
        after_import.actions[name] = functools.partial(on_optimiser, owner, method)
    after_import.actions["torch"] = on_torch
    after_import.actions["numpy.random"] = lambda module: module.seed(seed % 2**32)
    sys.meta_path.insert(0, after_import)
