"""What differs between the sides and is shown without being judged."""

from stepbench.core import workload
from stepbench.core.options import as_text
from stepbench.gate.checks.line import Line
from stepbench.gate.record import Case
from stepbench.measure import conditions


def _counts(case: Case) -> Line:
    base, head = case.base.counts, case.head.counts
    changes = [f"{key} {base[key]:,} -> {head[key]:,}" for key in workload.difference(base, head).changed]
    if changes:
        return Line("counts", "note", "; ".join(changes))
    if not (base and head):
        return Line("counts", "note", "not counted")
    if not any(head.values()):
        return Line("counts", "note", "no PyTorch operator ran in the measured process")
    return Line("counts", "note", "unchanged: " + ", ".join(f"{n:,} {key}" for key, n in head.items()))


def _settings(case: Case) -> list[str]:
    base, head = case.base.settings, case.head.settings
    names = [name for name in base | head if base.get(name) != head.get(name)]
    found = [f"{n} {as_text(base.get(n, 'not set'))} -> {as_text(head.get(n, 'not set'))}" for n in names]
    if case.own_threads:
        found.append("measured with each side's own threads, as the gate's would hide this")
    return found


def _limits(case: Case) -> list[Line]:
    if not case.loosened:
        return []
    text = f"head loosens {', '.join(case.loosened)}"
    if case.head_limits is None:
        return [Line("limits", "note", f"{text}, which was accepted")]
    advice = f"until it is merged, or accepted with 'Stepbench-Accept: {case.name} limits REASON'"
    return [Line("limits", "note", f"{text}; base's limits apply {advice}")]


def lines(case: Case) -> list[Line]:
    found = [_counts(case)] if case.pairs else []
    for check, texts in (("settings", _settings(case)), ("workload", workload.remarks(case.base, case.head))):
        if texts:
            found.append(Line(check, "note", "; ".join(texts)))
    # Taking turns cancels a busy CPU; it does not cancel a stranger's kernels as surely.
    strangers = conditions.doubts({"other_gpu_processes": case.head.conditions.get("other_gpu_processes")})
    warnings = [Line("warning", "note", text) for text in (*case.head.warnings, *strangers)]
    return [*found, *_limits(case), *warnings]
