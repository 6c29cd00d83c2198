"""Records a step as a CUDA graph, or as several where the host has a call to make in between.

Collectives are such calls. Kept out of the graphs, they work over any backend, ranks may replay graphs of
different shapes and record them at different times, and a rank that hangs can be told by its count of them.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

Call = Callable[[], object]

_recordings: list["Recording"] = []
_rehearsals: list[None] = []


def is_recording() -> bool:
    return bool(_recordings)


def on_host(call: Call) -> None:
    """Make the call now or, while recording, at this point of every replay."""
    if _recordings:
        _recordings[-1].cut(call)
    elif not _rehearsals:
        call()


def afterwards(call: Call) -> None:
    """Make the call now or, while recording, at the end of every replay, which leaves the graph whole."""
    if _recordings:
        _recordings[-1].closing_calls.append(call)
    else:
        call()


@contextmanager
def without_host_calls() -> Iterator[None]:
    """For steps that only warm up, which the other ranks do not take."""
    _rehearsals.append(None)
    try:
        yield
    finally:
        _rehearsals.pop()


@contextmanager
def warming_up(stream: torch.cuda.Stream) -> Iterator[None]:
    """Runs work as a recording will, since cuDNN and cuBLAS get ready anew for each thread and stream."""
    main = torch.cuda.current_stream()
    stream.wait_stream(main)
    with torch.cuda.stream(stream), torch.autograd.set_multithreading_enabled(False):
        yield
    main.wait_stream(stream)


class Recording:
    """Recording `work` runs nothing. It must have run before, under `warming_up` with the same stream."""

    def __init__(self, work: Callable[[], Any], stream: torch.cuda.Stream, pool: Any = None) -> None:
        self._stream = stream
        self._pool = pool or torch.cuda.graph_pool_handle()
        self._pieces: list[Call] = []
        self.closing_calls: list[Call] = []
        self._capture = ExitStack()
        _recordings.append(self)
        try:
            # A capture must end in the thread that began it, and a hook of the backward pass may end one.
            with self._capture, torch.autograd.set_multithreading_enabled(False):
                self._begin()
                self.result = work()
                """What `work` returned. Every replay overwrites its tensors."""
        finally:
            _recordings.pop()

    @classmethod
    def after_running(cls, work: Callable[[], Any]) -> tuple[Any, "Recording"]:
        """What one real run of `work` returns, and a recording for which that run was the warm-up."""
        stream = torch.cuda.Stream()
        with warming_up(stream):
            returned = work()
        return returned, cls(work, stream)

    def _begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        self._pieces.append(graph.replay)
        # A loader's threads, and NCCL's, go on using CUDA meanwhile.
        capture = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        self._capture.enter_context(capture)

    def cut(self, call: Call) -> None:
        self._capture.close()
        self._pieces.append(call)
        self._begin()

    def replay(self) -> None:
        for piece in self._pieces + self.closing_calls:
            piece()
