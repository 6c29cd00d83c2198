"""Compiles a step's Triton kernels on all cores at once. Left alone, each is compiled as it is reached."""

import contextvars
import gc
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

from models.runtime.compilers import is_known_triton_release

_MOST_THREADS = 16
_NO_CARD = -1


@contextmanager
def _no_collections() -> Iterator[None]:
    """In Python 3.11, `ast.parse` fails if a collection inside it lets another thread parse."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def precompile(package: str, dry_run: Callable[[], object]) -> None:
    """Call `dry_run` with the kernels of `package` compiled and not launched, so their outputs are junk.

    This leans on Triton's internals, so under another release it does nothing.
    """
    import triton

    if not is_known_triton_release() or triton.knobs.runtime.interpret:
        return
    threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    # A new thread is on the first card, and kernels ask what the card can do while they compile.
    card = torch.cuda.current_device() if torch.cuda.is_initialized() else _NO_CARD
    pool = ThreadPoolExecutor(threads, initializer=torch.cuda.set_device, initargs=(card,))
    with _no_collections(), pool:
        kernels = contextvars.copy_context().run(_compile, package, dry_run, pool)
        # Half the time goes to the C compiler, for each kernel's launcher. This leaves those in the cache.
        for kernel in filter(None, kernels):
            pool.submit(triton.runtime.driver.active.launcher_cls, kernel.src, kernel.metadata)


def _compile(package: str, dry_run: Callable[[], object], pool: Executor) -> list[Any]:
    import triton

    launch = triton.JITFunction.run
    # What fails here is compiled again at its first launch, and raises there.
    with triton.AsyncCompileMode(pool, ignore_errors=True) as mode:
        context = contextvars.copy_context()  # the mode is not set in autograd's thread

        def run(kernel: Any, *arguments: Any, warmup: bool, **options: Any) -> Any:
            if not kernel.fn.__module__.startswith(f"{package}."):
                return launch(kernel, *arguments, warmup=warmup, **options)
            return context.copy().run(launch, kernel, *arguments, warmup=True, **options)

        triton.JITFunction.run = run
        try:
            dry_run()
        finally:
            triton.JITFunction.run = launch
    return [future.kernel for future in mode.future_kernels.values()]
