"""Chooses each kernel's tile by timing a few on the card in use. Triton keeps the choice in its cache."""

from collections.abc import Callable, Sequence
from typing import Any

import triton
import triton.testing

_WARM_UP_MS, _TIMED_MS = 2, 10


def tuned(tiles: Sequence[tuple[int, int]], key: Sequence[str], overwrites: Sequence[str] = ()) -> Any:
    """For a kernel with the argument `TILE`. Each of `tiles` is a value for it and a number of warps.

    It is timed again for other values of the arguments in `key`. Those in `overwrites` are put back after
    each trial.
    """
    if triton.knobs.runtime.interpret:
        tiles = tiles[:1]
    choices = [triton.Config({"TILE": tile}, num_warps=warps) for tile, warps in tiles]
    return triton.autotune(choices, key, restore_value=overwrites, do_bench=_time, cache_results=True)


def covering(count: int) -> Callable[[dict[str, Any]], tuple[int]]:
    """The grid whose tiles cover `count`."""
    return lambda arguments: (triton.cdiv(count, arguments["TILE"]),)


def _time(launch: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
    return triton.testing.do_bench(launch, _WARM_UP_MS, _TIMED_MS, quantiles=quantiles)
