"""Where a benchmark's default micro-batch does not fit in memory, takes a smaller one more often."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from stepbench.core.record import Result
from stepbench.measure.catalog import Catalog, Entry

_MICRO_BATCH = "micro_batch"
_ACCUM = "accum"


class DoesNotFit(Exception):
    """A variant ran out of memory by itself, so it is no use measuring the others at that size."""


def _default_split(catalog: Catalog, entry: Entry) -> tuple[int, int] | None:
    """None unless the benchmark has both options and the user has set no part of the split."""
    if "last_micro_batch" in catalog.template.options:
        return None
    defaults = []
    for name in (_MICRO_BATCH, _ACCUM):
        default = entry.options.get(name, {}).get("default")
        if name in catalog.template.options or not isinstance(default, int):
            return None
        defaults.append(default)
    return defaults[0], defaults[1]


def _smaller_splits(micro_batch: int, accum: int) -> Iterator[tuple[int, int]]:
    """Each has as many samples a step."""
    for size in range(micro_batch - 1, 0, -1):
        if micro_batch % size == 0:
            yield size, micro_batch * accum // size


def measure_what_fits(
    catalog: Catalog, entries: Sequence[Entry], measure: Callable[[Catalog, bool], list[Result]]
) -> list[Result]:
    """`entries` are one benchmark's variants. All take the same split, so that their speed-ups still hold.

    `measure` is told whether it may give up, by raising `DoesNotFit`.
    """
    default = _default_split(catalog, entries[0])
    if default is None or default[0] == 1:
        return measure(catalog, False)
    with suppress(DoesNotFit):
        return measure(catalog, True)
    for size, accum in _smaller_splits(*default):
        options = {**catalog.template.options, _MICRO_BATCH: str(size), _ACCUM: str(accum)}
        template = dataclasses.replace(catalog.template, options=options)
        try:
            results = measure(dataclasses.replace(catalog, template=template), True)
        except DoesNotFit:
            continue
        for result in results:
            if result.status == "ok":
                result.warnings.append(
                    f"the default micro-batch of {default[0]} ran out of memory, so this is with "
                    f"-u {_MICRO_BATCH}={size} -u {_ACCUM}={accum}"
                )
        return results
    return measure(catalog, False)
