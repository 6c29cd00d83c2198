"""What differs between the torch releases that a side may have."""

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

from stepbench.core.oldest_torch import release

F = TypeVar("F", bound=Callable[..., Any])
_RELEASE = release(torch.__version__)
_frames: Any = eval_frame
_wrappers: set[CodeType] = set()

PROFILES_ALL_THREADS = _RELEASE >= (2, 7)


def passed_over(wrapper: F) -> F:
    """torch.compile leaves its frame alone and goes on with what it calls, as if it were not there."""
    _wrappers.add(wrapper.__code__)
    if _RELEASE >= (2, 7):
        strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
        _frames.set_code_exec_strategy(wrapper.__code__, strategy)
    else:
        _frames.skip_code(wrapper.__code__)
    return wrapper


def guards_a_wrapper(guard: str) -> bool:
    """torch 2.16 guards on a method's code, by its id, and so recompiles when a wrapper is taken out."""
    return any(str(id(code)) in guard for code in _wrappers)


def passed_over_whole(function: Callable[..., None]) -> Callable[..., None]:
    """torch.compile leaves alone what it calls too."""
    if _RELEASE >= (2, 7):
        skip = _frames._FrameAction.SKIP
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
        return function

    @passed_over
    def wrapper(*args: Any) -> None:
        compiler = _frames.set_eval_frame(None)
        try:
            function(*args)
        finally:
            _frames.set_eval_frame(compiler)

    return wrapper


def begins_compiled_call(code: CodeType) -> bool:
    if not code.co_filename.endswith("_dynamo/eval_frame.py"):
        return False
    if _RELEASE >= (2, 8):
        return code.co_name == "compile_wrapper"
    # torch.compiler.disable's wrapper has the same name.
    return code.co_name == "_fn" and "cleanups" in code.co_varnames


def uses_tf32(flags: Any) -> bool:
    """`flags` is `torch.backends.cuda.matmul` or `torch.backends.cudnn`."""
    if _RELEASE < (2, 9):
        return bool(flags.allow_tf32)
    # torch refuses to read the older flag once the newer one has been set.
    owner = flags.conv if flags is torch.backends.cudnn else flags
    return bool(owner.fp32_precision == "tf32")


def cpu_kernel(name: str) -> tuple[str, Callable[..., Any]]:
    """The dispatch key at which to replace an ATen operator's kernel, and how to call it from there."""
    if _RELEASE >= (2, 9):
        return "CPU", torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed
    path = name if "." in name else f"{name}.default"
    operator = functools.reduce(getattr, path.split("."), torch.ops.aten)
    if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return "CPU", lambda keys, *args, **kwargs: operator.decompose(*args, **kwargs)
    # A kernel that has been replaced is out of reach, so this takes the idle key just above it.
    above = torch._C.DispatchKey.BackendSelect
    return above.name, lambda keys, *args, **kwargs: operator.redispatch(keys.remove(above), *args, **kwargs)
