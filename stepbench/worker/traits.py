"""Facts about a step that bear on its speed, and that need no clock to find."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.data.dataloader import _BaseDataLoaderIter

from stepbench.worker.imports import Checkout
from stepbench.worker.releases import guards_a_wrapper
from stepbench.worker.sampling import own_name

_SITE_IN_A_GUARD = re.compile(r"# (\S+\.py):(\d+) in ")
_LONGEST_REASON = 160


def _kind_of_update(optimiser: torch.optim.Optimizer) -> str:
    name = type(optimiser).__name__
    group = optimiser.param_groups[0]
    if group.get("fused"):
        return f"fused {name}"
    if "foreach" not in group:
        return name
    is_batched = group["foreach"] or (group["foreach"] is None and any(p.is_cuda for p in group["params"]))
    return f"{name} with foreach" if is_batched else f"{name}, one tensor at a time"


def _precision(module: nn.Module) -> str | None:
    weight = next(module.parameters(recurse=False), None)
    if weight is None:
        return None
    if torch.is_autocast_enabled(weight.device.type):
        return f"autocast to {torch.get_autocast_dtype(weight.device.type)}".replace("torch.", "")
    return str(weight.dtype).removeprefix("torch.")


class Traits:
    """Each is what most of the calls that it was noted at had."""

    def __init__(self) -> None:
        self._seen: dict[str, Counter[str]] = defaultdict(Counter)
        self._updates: set[str] = set()

    def note(self, subject: object) -> None:
        found: dict[str, object] = {}
        if isinstance(subject, nn.Module):
            found["anomaly detection"] = "on" if torch.is_anomaly_enabled() else "off"
            found["precision"] = _precision(subject) or _precision(_first_with_weights(subject))
        elif isinstance(subject, _BaseDataLoaderIter):
            found["loader workers"] = subject._num_workers
            found["pinned memory"] = "on" if subject._pin_memory else "off"
        elif isinstance(subject, torch.optim.Optimizer):
            self._updates.add(_kind_of_update(subject))
        for name, value in found.items():
            if value is not None:
                self._seen[name][str(value)] += 1

    def found(self) -> dict[str, str]:
        found = {name: values.most_common(1)[0][0] for name, values in self._seen.items()}
        if self._updates:
            found["optimiser"] = " and ".join(sorted(self._updates))
        return found


def _first_with_weights(module: nn.Module) -> nn.Module:
    """Of a compiled model, whose parts are not seen to run."""
    if not hasattr(module, "_orig_mod"):
        return module
    return next((part for part in module.modules() if part._parameters), module)


class ModuleNames:
    """The layers of a stack share one name, so that what grows in each of them adds up."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self.parameters: Counter[str] = Counter()

    def learn(self, model: nn.Module) -> None:
        if id(model) in self._names:
            return
        for path, module in model.named_modules():
            if id(module) in self._names:
                continue
            path = re.sub(r"\b\d+\.", "*.", path.removeprefix("_orig_mod").lstrip("."))
            kind = type(module).__name__
            self._names[id(module)] = name = f"{path} ({kind})" if path else kind
            weights = sum(weight.numel() for weight in module.parameters(recurse=False))
            if weights:
                self.parameters[name] += weights

    def of(self, module: nn.Module) -> str:
        return self._names.get(id(module), "")


def _innermost_own(checkout: Checkout, frames: Iterable[tuple[str, object]]) -> str | None:
    sites = [f"{name}:{line}" for file, line in frames if (name := own_name(checkout, file))]
    return sites[-1] if sites else None


def _brief(reason: str) -> str:
    return reason.strip().partition("\n")[0].partition("  # ")[0].strip()[:_LONGEST_REASON]


def graph_breaks(checkout: Checkout) -> dict[str, str]:
    utils: Any = sys.modules.get("torch._dynamo.utils")
    found = {}
    for each in utils.graph_break_reasons if utils else ():
        site = _innermost_own(checkout, ((frame.filename, frame.lineno) for frame in each.user_stack))
        if each.graph_break:
            found[site or "inside a library"] = _brief(each.reason)
    return found


def _whole_path(end: str) -> str:
    """torch cuts off the characters that a path shares with its own."""
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    matching = [file for file in files if isinstance(file, str) and file.endswith(end)]
    return min(matching, key=len, default=end)


def recompiles(checkout: Checkout) -> dict[str, str]:
    utils: Any = sys.modules.get("torch._dynamo.utils")
    found = {}
    for code, failures in utils.guard_failures.items() if utils else ():
        reasons = [reason for reason in map(str, failures) if not guards_a_wrapper(reason)]
        if not reasons:
            continue
        reason = max(reasons)  # each starts with its compilation's number: take the latest
        guarded = [(_whole_path(end), line) for end, line in _SITE_IN_A_GUARD.findall(reason)[:1]]
        site = _innermost_own(checkout, [(code.co_filename, code.co_firstlineno), *guarded])
        found[site or code.co_name] = re.sub(r"^[\d/_]+: ", "", _brief(reason))
    return found
