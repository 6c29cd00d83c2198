"""Notices compilation inside timed steps, and compiled code that gave up and runs eagerly."""

import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from stepbench.errors import StepError
from stepbench.worker.objects import live
from stepbench.worker.releases import begins_compiled_call

# torch 2.6 calls the recompile limit `cache_size_limit`.
_GAVE_UP = ("recompile_limit", "cache_size_limit", "WON'T CONVERT")


def _counter(group: str, name: str) -> int:
    # Importing dynamo takes seconds, and a step that has not imported it has not compiled.
    utils = sys.modules.get("torch._dynamo.utils")
    return utils.counters[group][name] if utils else 0


def count_graphs() -> int:
    return _counter("stats", "unique_graphs")


def has_compiled() -> bool:
    return count_graphs() > 0


def not_compiling() -> AbstractContextManager[object]:
    """Steps run eagerly inside it, so that torch.compile does not start on what watches them.

    It can be on in a step of which it has made no graph, as around an `nn.Sequential`.
    """
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Kept from torch.compile, which is imported only when the function is first called."""

    def plain(*args: Any, **kwargs: Any) -> Any:  # torch sets an attribute, which a method refuses
        return function(*args, **kwargs)

    return torch._disable_dynamo(plain)


def is_inside_compiled_call() -> bool:
    """A script is held there if it compiles its whole step. No stance holds for the rest of that call."""
    return any(begins_compiled_call(frame.f_code) for frame, _ in traceback.walk_stack(sys._getframe()))


def kept_eager(function: Callable[..., Any]) -> Callable[..., Any]:
    """Called at a graph break, a plain wrapper would itself be compiled."""
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function


def _triton_tuners() -> list[Any]:
    tuner = getattr(sys.modules.get("triton.runtime.autotuner"), "Autotuner", None)
    return live(tuner) if tuner else []


def _torch_is_set_to_tune() -> bool:
    return torch.backends.cudnn.benchmark or (torch.cuda.is_initialized() and torch.cuda.tunable.is_enabled())


def tunes_kernels() -> bool:
    """Whether this process has chosen kernels by timing them, in a way that the next one would repeat.

    What torch.compile chooses is cached on disk.
    """
    return _torch_is_set_to_tune() or any(tuner.cache for tuner in _triton_tuners())


def may_compile_beside_others() -> bool:
    """Whether Inductor is set to compile a step that shows no sign of choosing kernels by their time."""
    if "torch._dynamo" not in sys.modules or _torch_is_set_to_tune():
        return False
    backends = live(torch._TorchCompileInductorWrapper)
    if not backends or any(each.config.get("max_autotune") for each in backends):
        return False
    return not _triton_tuners()


def unused_compilation() -> list[str]:
    """A warning, if a model was given to torch.compile and nothing came of it."""
    dynamo = sys.modules.get("torch._dynamo")
    if dynamo is None or has_compiled():
        return []
    for module in live(torch.nn.Module):
        in_place = hasattr(vars(module).get("_compiled_call_impl"), "_torchdynamo_orig_callable")
        if in_place or issubclass(type(module), dynamo.OptimizedModule):
            return ["a model was given to torch.compile, which made no graph, so this is an eager step"]
    return []


def _skipped_by_backend() -> str | None:
    """A function that was handed to the backend and came back with no graph. torch logs no warning of it."""
    utils = sys.modules.get("torch._dynamo.utils")
    if not utils:
        return None
    for frame in utils.get_compilation_metrics():
        reached_backend = frame.co_name and frame.backend_compile_time_s is not None
        if reached_backend and frame.graph_op_count is None and frame.fail_type is None:
            return f"the backend skipped {frame.co_name}, as Inductor does for bf16 on a card before Ampere"
    return None


def _guard_failures() -> list[str]:
    utils = sys.modules.get("torch._dynamo.utils")
    if not utils:
        return []
    found = []
    for code, reasons in utils.guard_failures.items():
        for reason in reasons:
            first_line = str(reason).partition("\n")[0]
            found.append(f"in {code.co_name}, {first_line}")
    return found


class CompileWatch(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._fallback: str | None = None
        logging.getLogger("torch._dynamo.convert_frame").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if self._fallback is None and any(sign in message for sign in _GAVE_UP):
            lines = [line.strip() for line in message.splitlines() if line.strip()]
            errors = [line for line in lines if "Error: " in line or "Exception: " in line]
            causes = errors[-1:] or lines[1:3]
            self._fallback = "; ".join([lines[0], *causes])

    def fallback(self) -> str | None:
        cause = self._fallback or _skipped_by_backend()
        return f"torch.compile fell back to eager: {cause}" if cause else None

    @contextmanager
    def watching(self) -> Iterator[list[str]]:
        """Afterwards the list says what the body compiled, if anything."""
        graphs = count_graphs()
        failures = set(_guard_failures())
        compiled: list[str] = []
        with _triton_compiles() as kernels:
            yield compiled
        if count_graphs() > graphs:
            causes = [cause for cause in _guard_failures() if cause not in failures]
            cause = causes[0] if causes else "a function was first reached after warm-up"
            compiled.append(f"torch.compile recompiled during timing: {cause}")
        if kernels:
            compiled.append(f"Triton recompiled {kernels[0]} during timing")

    @contextmanager
    def forbidding(self) -> Iterator[None]:
        """Raises StepError if the body compiled anything, or ran code that had fallen back to eager."""
        with self.watching() as compiled:
            yield
        fallback = self.fallback()
        if fallback:
            raise StepError(fallback)
        if compiled:
            raise StepError(compiled[0])

    def warnings(self) -> list[str]:
        found = [
            f"{name} is set, so torch.compile does nothing"
            for name in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE")
            if os.environ.get(name) == "1"
        ]
        skips = _counter("inductor", "cudagraph_skips")
        if skips:
            found.append(f"torch.compile was asked for CUDA graphs and ran {skips} graph(s) without them")
        return found


@contextmanager
def _triton_compiles() -> Iterator[list[str]]:
    kernels: list[str] = []
    knobs = sys.modules.get("triton.knobs")
    if knobs is None or knobs.runtime.jit_post_compile_hook is not None:
        yield kernels
        return

    def note(*, fn: Any, **_: object) -> None:
        kernels.append(fn.name)

    knobs.runtime.jit_post_compile_hook = note
    try:
        yield kernels
    finally:
        knobs.runtime.jit_post_compile_hook = None
