"""Checks out two commits and finds their benchmarks: all that a gate can do without measuring."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

from stepbench.compare.rounds import Alone, on_one_thread_if_cpu, steadied
from stepbench.core import scratch, settings
from stepbench.core.options import suggestion
from stepbench.core.project import Project, may_hold
from stepbench.core.settings import Settings
from stepbench.core.side import Side
from stepbench.errors import BadInput
from stepbench.gate import packages
from stepbench.gate.policy import Acceptance, Limits, accepted_in_commits
from stepbench.gate.record import ABSENT, Case, Gate, Revision
from stepbench.host import gpu
from stepbench.measure import catalog, environment
from stepbench.measure.catalog import Catalog, Entry
from stepbench.measure.pythons import Choice
from stepbench.measure.single import blank
from stepbench.measure.timing import Schedule
from stepbench.process.launcher import Launcher
from stepbench.source import git
from stepbench.source.checkouts import Repository
from stepbench.source.locks import lock_hash


@dataclass(frozen=True)
class Request:
    repository: Repository
    base: str
    head: str | None
    """None is the working tree."""
    template: Side
    """The size, device and options. Its project is replaced by each commit's."""
    names: Sequence[str] = ()
    limits: Mapping[str, float] = field(default_factory=dict)
    """Fields of `Limits` that overrule the project's settings."""
    budget: float | None = None
    schedule: Schedule = field(default_factory=Schedule)
    acceptances: Sequence[Acceptance] = ()
    head_is_history: bool = False
    """Then a mistake in its settings is past mending, and does not stop the gate."""
    pythons: tuple[Choice, Choice] = (Choice(), Choice())
    """Of base and head."""


@dataclass
class Prepared:
    request: Request
    gate: Gate
    launcher: Launcher
    sides: dict[str, tuple[Side, Side]] = field(default_factory=dict)
    entries: dict[str, Entry] = field(default_factory=dict)
    alone: dict[tuple[str, str], Alone] = field(default_factory=dict)
    """By benchmark and role, as the last round left it."""
    crowded: set[str] = field(default_factory=set)
    """The benchmarks whose pairs failed when several were started together."""


@dataclass(frozen=True)
class _Commit:
    catalog: Catalog
    settings: Settings

    def entry(self, name: str) -> Entry:
        for entry in self.catalog.entries:
            if entry.name == name or (entry.whole_suite and name.startswith(f"{entry.name}/")):
                return dataclasses.replace(entry, name=name)
        return Entry(name, unavailable=ABSENT)

    def limits(self, name: str, flags: Mapping[str, float]) -> Limits:
        configured = {key.replace("-", "_"): value for key, value in self.settings.limits_for(name).items()}
        declared = Limits(tolerance=self.entry(name).tolerance)
        return dataclasses.replace(declared, **configured | dict(flags))


def _revision(repository: Repository, ref: str | None, commit: str, side: Side) -> Revision:
    project = side.project
    lock = lock_hash(project.root, project.checkout or project.root)
    subject = git.subject(repository.top, commit)
    return Revision(ref or "HEAD", commit, subject, lock, ref is None, side.python, packages.versions(side))


def _as_expected(side: Side) -> Side:
    """As its workers will probably start, so that one server can fork those that list benchmarks too."""
    likely_device = side.device or ("cuda" if gpu.driver() else "cpu")
    return steadied(on_one_thread_if_cpu(side, likely_device))


def _discover(side: Side, names: Sequence[str], launcher: Launcher) -> Catalog:
    found = catalog.discover(_as_expected(side), names, launcher)
    settled = dataclasses.replace(side, device=found.template.device, size=found.template.size)
    return dataclasses.replace(found, template=on_one_thread_if_cpu(settled, settled.device))


def _case(request: Request, name: str, base: _Commit, head: _Commit) -> Case:
    wanted = head.limits(name, request.limits)
    case = Case(
        blank(base.catalog.template, base.entry(name)),
        blank(head.catalog.template, head.entry(name)),
        name=name,
        limits=wanted,
    )
    if case.measurable:
        # The stricter, or a commit could make training worse and wave that through in one go.
        before, device = base.limits(name, request.limits), case.head.device["type"]
        case.limits = before.stricter(wanted, device)
        case.loosened = before.loosened_by(wanted, device)
        case.head_limits = wanted if case.loosened else None
    return case


def _add_cases(prepared: Prepared, base: _Commit, head: _Commit) -> None:
    gate = prepared.gate
    names = dict.fromkeys(entry.name for entry in (*head.catalog.entries, *base.catalog.entries))
    for name in names:
        before, after = base.entry(name), head.entry(name)
        known_by_name = any(other.startswith(f"{name}/") for other in names)
        if known_by_name and (before.whole_suite or after.whole_suite):
            continue  # the other side could load this suite
        if after.unavailable and before.unavailable:
            gate.skipped[name] = before.unavailable if after.unavailable == ABSENT else after.unavailable
            continue
        gate.cases.append(_case(prepared.request, name, base, head))
        prepared.sides[name] = base.catalog.side(before), head.catalog.side(after)
        prepared.entries[name] = after
    gate.timed = sum(case.measurable for case in gate.cases)
    gate.apply_accepted_limits()


def _refuse_unused_limits(head: _Commit, selected: Sequence[str]) -> None:
    """Limits under a misspelt name would leave the benchmark with others than its owner thinks."""
    entries = [*head.catalog.entries, *head.catalog.unselected]
    suites = head.catalog.template.project.suites()
    unread = [suite for suite in suites if selected and not any(may_hold(suite, name) for name in selected)]
    for pattern in head.settings.limits:
        if pattern in ("*", catalog.SCRIPT) or any(entry.matches(pattern) for entry in entries):
            continue
        if not any(may_hold(suite, pattern) for suite in unread):
            nearest = suggestion(pattern, [entry.name for entry in entries])
            where = f'tool.stepbench.benchmarks."{pattern}"'
            raise BadInput(
                f"pyproject.toml: {where} matches no benchmark, so its limits do nothing.{nearest}"
            )


def refuse_nothing(gate: Gate) -> None:
    if not gate.cases:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in gate.skipped.items())
        raise BadInput(f"no selected benchmark can run here ({reasons})")


def _read_commits(request: Request, sides: list[Side], launcher: Launcher, gate: Gate) -> list[_Commit]:
    if not any(catalog.has_benchmarks(side) for side in sides):
        where = request.repository.root / "suites"
        raise BadInput(
            f"neither side has a suite: the gate runs the benchmarks in {where}/*.py, or a training script, "
            "as in `stepbench gate main -- python train.py`"
        )
    head_settings = settings.load(sides[1].project.root)
    try:
        base_settings = settings.load(sides[0].project.root)
    except BadInput:
        base_settings = Settings()
        gate.remarks.append("base's pyproject.toml could not be read, so its limits are the defaults")
    gate.remarks += head_settings.readings
    with ThreadPoolExecutor() as pool:
        base, head = pool.map(lambda side: _discover(side, request.names, launcher), sides)
    # Options that only base rejects are base's failure, and no mistake of the user's.
    known = [*head.entries, *(dataclasses.replace(entry, invalid=None) for entry in base.entries)]
    catalog.check(head.template, request.names, known)
    return [_Commit(base, base_settings), _Commit(head, head_settings)]


def _empty_gate(request: Request, commits: list[str], sides: list[Side]) -> Gate:
    repository = request.repository
    accepted, malformed = accepted_in_commits(repository.top, *commits)
    if request.head_is_history:
        accepted = []  # a slowdown that was accepted still has a commit
    return Gate(
        _revision(repository, request.base, commits[0], sides[0]),
        _revision(repository, request.head, commits[1], sides[1]),
        environment.describe(Project(repository.root), sides[1].python),
        given=list(request.template.options),
        acceptances=[*request.acceptances, *accepted],
        remarks=[*packages.unmeasured_lock(sides), *malformed],
    )


@contextmanager
def prepare(request: Request) -> Iterator[Prepared]:
    repository = request.repository
    commits = [git.resolve(repository.top, ref) for ref in (request.base, request.head or "HEAD")]
    with scratch.folder() as folder, Launcher() as launcher:
        if Project(repository.root).suites() and not any(request.pythons):
            launcher.server(_as_expected(request.template))  # imports torch meanwhile
        sources = {"base": commits[0], "head": commits[1] if request.head else None}
        sides = [
            python.apply(repository.side(request.template, commit, folder / role), commit)
            for python, (role, commit) in zip(request.pythons, sources.items(), strict=True)
        ]
        prepared = Prepared(request, _empty_gate(request, commits, sides), launcher)
        base, head = _read_commits(request, sides, launcher, prepared.gate)
        if not (request.head_is_history or request.template.script):
            _refuse_unused_limits(head, request.names)
        _add_cases(prepared, base, head)
        refuse_nothing(prepared.gate)
        yield prepared
