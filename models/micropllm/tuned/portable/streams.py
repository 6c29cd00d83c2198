"""Runs independent work beside the main stream's."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch


@contextmanager
def meanwhile(
    calls: Sequence[Callable[[], None]], device: torch.device, streams: int, *, urgent: bool = False
) -> Iterator[None]:
    """Deals the calls out to that many streams. They are complete when the `with` block ends.

    If they are `urgent`, their programs go before those of the main stream.
    """
    if device.type != "cuda":
        for call in calls:
            call()
        yield
        return
    main = torch.cuda.current_stream(device)
    sides = [_side_stream(device, number, urgent) for number in range(streams)]
    for number, side in enumerate(sides):
        side.wait_stream(main)
        with torch.cuda.stream(side):
            for call in calls[number::streams]:
                call()
    yield
    for side in sides:
        main.wait_stream(side)


@functools.cache
def _side_stream(device: torch.device, number: int, urgent: bool) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1 if urgent else 0)
