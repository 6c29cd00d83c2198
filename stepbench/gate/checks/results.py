"""Whether head computes what base does: the same outputs, and weights that move alike."""

from collections.abc import Iterable

from stepbench.compare import equivalence, weights
from stepbench.compare.comparison import Observed
from stepbench.gate.checks.line import Line
from stepbench.gate.record import Case

_PARAMETERS_SHOWN = 12
_BEYOND_ROUNDING = 10  # times the tolerance; a card's kernels do not repeat to the last bit


def _outputs(case: Case, tolerance: float) -> tuple[str, str]:
    """A status and its text."""
    base = [pair.base.outputs for pair in case.pairs]
    head = [pair.head.outputs for pair in case.pairs]
    # A script's losses are inferred, so one that is no longer seen says nothing about its training.
    if case.head.script and all(loss is None for run in head for loss in run):
        return "note", "not checked: no loss was seen, which `stepbench.step(loss=loss)` would give"
    found = equivalence.differences(base, head, tolerance)
    if not found:
        return "note", "not checked: the step returns nothing that repeats from run to run"
    worst = found[0]
    if worst.changed:
        return "changed", str(worst)
    if worst.relative > tolerance:
        return "pass", f"within base's own spread from run to run: {worst}"
    if worst.relative:
        return "pass", f"{worst.relative:.1e} apart at most; tolerance {tolerance:g}"
    return "pass", "identical"


def _compared(case: Case, tolerance: float) -> Line:
    status, text = _outputs(case, tolerance)
    base = [pair.base.weights for pair in case.pairs if pair.base.weights is not None]
    head = [pair.head.weights for pair in case.pairs if pair.head.weights is not None]
    if not (base and head):
        return Line("results", status, text)
    moved = weights.compare(base, head, tolerance)
    if moved is None:
        return Line("results", status, f"{text}; no weights were seen to move")
    if not moved.changed:
        if status == "note":
            return Line("results", "pass", f"{moved.text}; outputs {text}")
        return Line("results", status, f"{text}; {moved.text}")
    details = moved.details[:_PARAMETERS_SHOWN]
    if len(moved.details) > _PARAMETERS_SHOWN:
        details.append(f"and {len(moved.details) - _PARAMETERS_SHOWN} more")
    both = f"{text}; {moved.text}" if status == "changed" else moved.text
    return Line("results", "changed", both, details)


def _why_it_does_not_repeat(case: Case, tolerance: float) -> str | None:
    """A suite is told its seed. A script may take one from the clock, and then its runs prove nothing."""
    runs = [pair.base for pair in case.pairs]
    if len(runs) < 2:
        return None
    starts = {tuple(sorted(each.start for each in run.weights)) for run in runs if run.weights}
    if len(starts) > 1:
        return "its weights start differently in each run of base, so its seed is the clock's or the system's"
    for run in runs[1:]:
        found = equivalence.differences([runs[0].outputs], [run.outputs], _BEYOND_ROUNDING * tolerance)
        if found and found[0].changed:
            first = f"{found[0].where} gave {found[0].base} and {found[0].head} in two runs of base"
            return f"{first}, from equal weights, so its batches or its noise come from an unseeded source"
    return None


def _learns(runs: Iterable[Observed]) -> bool:
    return any(movement.distance for run in runs for movement in run.weights or ())


def check(case: Case) -> Line:
    tolerance = case.limits.tolerance_on(case.head.device["type"])
    line = _compared(case, tolerance)
    if not case.head.script:
        return line
    if _learns(pair.base for pair in case.pairs) and not _learns(pair.head for pair in case.pairs):
        return line
    cause = _why_it_does_not_repeat(case, max(tolerance, equivalence.DEFAULT_TOLERANCE["cpu"]))
    if cause:
        return Line("results", "note", f"results not checked: {cause}")
    if line.status == "changed" and len(case.pairs) < 2:
        return Line(
            "results", "inconclusive", f"{line.text}; one pair cannot show whether base repeats itself"
        )
    return line
