"""Where a benchmark's default micro-batch does not fit in memory, takes a smaller one more often."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from stepbench.core.record import Result
from stepbench.measure.catalog import Catalog, Entry

_MICRO_BATCH = "micro_batch"
_ACCUM = "accum"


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


def _ran_out(results: Sequence[Result]) -> bool:
    return any(result.failure == "memory" for result in results)


def measure_what_fits(
    catalog: Catalog, entries: Sequence[Entry], measure: Callable[[Catalog], list[Result]]
) -> list[Result]:
    """`entries` are one benchmark's variants. All take the same split, so that their speed-ups still hold."""
    at_default = measure(catalog)
    default = _default_split(catalog, entries[0])
    if default is None or not _ran_out(at_default):
        return at_default
    for size, accum in _smaller_splits(*default):
        options = {**catalog.template.options, _MICRO_BATCH: str(size), _ACCUM: str(accum)}
        template = dataclasses.replace(catalog.template, options=options)
        results = measure(dataclasses.replace(catalog, template=template))
        if _ran_out(results):
            continue
        for result in results:
            if result.status == "ok":
                result.warnings.append(
                    f"the default micro-batch of {default[0]} ran out of memory, so this is with "
                    f"-u {_MICRO_BATCH}={size} -u {_ACCUM}={accum}"
                )
        return results
    return at_default
