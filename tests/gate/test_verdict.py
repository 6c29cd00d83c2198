"""Verdicts from made-up evidence, so that no test depends on this machine's timing."""

import json
from xml.etree import ElementTree

import pytest

from stepbench import cli
from stepbench.compare.comparison import Observed, Pair
from stepbench.core import settings
from stepbench.core.record import Result
from stepbench.errors import BadInput
from stepbench.gate import calibration, verdict
from stepbench.gate.policy import Limits, parse_acceptance
from stepbench.gate.record import ABSENT, Case, Gate, Revision
from stepbench.measure import sync_rates
from stepbench.report import calibration_view, gate_views


def case(name="a/b", ratio=1.0, pairs=6, noise=0.001, **head):
    def result():
        return Result(
            name, seconds=[1.0], workload={"batch": 8}, device={"type": "cpu"}, counts={"operators": 5}
        )

    def trial(**fields):
        return Observed(
            **{"seconds": [1.0] * 20, "outputs": [2.0, 1.0], "peak_bytes": 100, "sync_sites": {}} | fields
        )

    made = [
        Pair(trial(), trial(**{"seconds": [ratio + noise * (-1) ** n] * 20} | head), block=2)
        for n in range(pairs)
    ]
    return Case(result(), result(), made, name=name, limits=Limits())


def gate(*cases, **fields):
    revision = Revision("main", "0" * 40, "`x` <b>@you</b> | [a](b)\x1b[2J", None)
    return Gate(revision, revision, {}, list(cases), **fields)


def judged(one, **fields):
    (judgement,) = verdict.judge(gate(one, **fields))
    return judgement.verdict, {line.check: line for line in judgement.lines}


@pytest.mark.parametrize(
    ("made", "expected", "check"),
    [
        (case(), "pass", "time"),
        (case(ratio=1.02), "pass", "time"),
        (case(ratio=1.05), "regression", "time"),
        (case(ratio=1.05, noise=0.03), "inconclusive", "time"),
        (case(ratio=2, pairs=3), "inconclusive", "time"),
        (case(seconds=([1.0] * 9 + [3.0]) * 2), "regression", "time"),
        (case(seconds=[2.0] * 20, queued=[1.0] * 20), "pass", "time"),
        (case(ratio=0.5, outputs=[2.0, 1.001]), "changed", "results"),
        (case(ratio=2, outputs=[None, None]), "changed", "results"),
        (case(outputs=[2.0, 1.00001]), "pass", "results"),
        (case(sync_sites={"m.py:1": 1}), "regression", "syncs"),
        (case(peak_bytes=106), "regression", "memory"),
        (case(peak_bytes=104), "pass", "memory"),
        (case(peak_bytes=53 << 20, pairs=1), "inconclusive", "memory"),
        (case(peak_bytes=200 << 20, pairs=1), "regression", "memory"),
        (case(growth={"card": 512_000}), "regression", "memory"),
    ],
)
def test_each_check_decides(made, expected, check):
    found, lines = judged(made)
    assert found == lines[check].status == expected


def test_many_benchmarks_widen_each_interval():
    made = case(ratio=1.05, noise=0.006)
    assert [judged(made, timed=n)[0] for n in (1, 50)] == ["regression", "inconclusive"]


def test_bases_own_spread_is_allowed_and_heads_is_not():
    noisy_base, noisy_head = case(outputs=[2.0, 1.01]), case()
    for n in range(6):
        noisy_base.pairs[n].base.outputs = [2.0, 1 + 0.002 * n]
        noisy_head.pairs[n].head.outputs = [2.0, 1 + 0.002 * n]
    assert (judged(noisy_base)[0], judged(noisy_head)[0]) == ("pass", "changed")


def test_only_the_new_sync_is_named_when_lines_move():
    made = case(sync_sites={"m.py:12": 1, "m.py:13": 2})
    for pair in made.pairs:
        pair.base.sync_sites = {"m.py:13": 1}
    made.sources = {"base": {"m.py:13": "old()"}, "head": {"m.py:12": "old()", "m.py:13": "new()"}}
    assert judged(made)[1]["syncs"].details == ["+2 at m.py:13  new()"]


@pytest.mark.parametrize(
    ("base", "head", "expected"),
    [
        ([0, 1] * 20, [1, 0] * 20, "pass"),
        (([0] * 6 + [3]) * 6, ([3] + [0] * 6) * 6, "pass"),
        ([1] + [0] * 29 + [0] * 10, [0] * 5 + [1] + [0] * 29 + [1] + [0] * 4, "pass"),
        ([1] * 40, ([1] * 9 + [2]) * 4, "regression"),
        ([0, 1] * 20, [1] * 40, "regression"),
        ([0] * 40, [0] * 39 + [1], "note"),
    ],
    ids=["phase", "phase of a period", "seen once on base", "rare", "more often", "once"],
)
def test_syncs_are_judged_as_a_rate(base, head, expected):
    made = case()
    for pair in made.pairs:
        for observed, counts in ((pair.base, base), (pair.head, head)):
            rates = sync_rates.from_counts({"m.py:1": counts} if any(counts) else {}, len(counts))
            observed.sync_sites, observed.sync_steps = rates.sites, rates.steps
            observed.syncs_seen_once = rates.seen_once
    assert judged(made)[1]["syncs"].status == expected


@pytest.mark.parametrize(("before", "after"), [(99_000, 100_000), (900, 1_050)])
def test_a_leak_that_base_has_too_is_only_shown(before, after):
    made = case(growth={"host": after})
    made.pairs[0].base.growth = {"host": before}
    found, lines = judged(made)
    assert (found, lines["memory"].details) == (
        "pass",
        [f"the host's memory grows by {after:,} bytes a step (base: {before:,})"],
    )


def test_a_step_with_no_operator_in_sight_does_not_pass_its_syncs():
    made = case()
    made.head.counts = {"operators": 0}
    assert judged(made)[1]["syncs"].status == "note"


def test_a_new_benchmark_that_has_not_run_is_no_pass():
    made = case(pairs=0)
    made.base.update({"status": "skipped", "reason": ABSENT})
    assert judged(made)[0] == "new"
    made.head.seconds, made.head.workload = [], {}
    assert judged(made)[0] == "inconclusive"
    made.base.status = "ok"
    assert judged(made, acceptances=[parse_acceptance("a time slower", "--accept")])[0] == "inconclusive"


def test_an_accepted_workload_is_measured_per_item():
    made = case(ratio=1.5, pairs=3)
    made.base.items, made.head.items, made.head.workload = 8, 16, {"batch": 16}
    accepted = gate(made, acceptances=[parse_acceptance("a workload larger", "--accept")])
    assert (verdict.needs_pairs(gate(made), made), verdict.needs_pairs(accepted, made)) == (False, True)
    made.pairs *= 2
    (judgement,) = verdict.judge(accepted)
    assert (judgement.verdict, verdict.needs_pairs(accepted, made)) == ("pass", False)
    assert (judgement.ratio, judgement.ratio_per_item) == pytest.approx((1.5, 0.75), rel=1e-3)


def test_the_stricter_limits_apply_until_the_looser_are_accepted():
    base, head = Limits(memory_threshold=0.1), Limits(threshold=5, tolerance=10)
    assert base.stricter(head, "cpu") == Limits()
    assert base.loosened_by(head, "cpu") == ["threshold 3% -> 500%", "tolerance 0.0001 -> 10"]
    assert base.stricter(Limits(tolerance=5e-4), "cuda").tolerance == 5e-4
    made = case(ratio=1.8)
    made.loosened, made.head_limits = base.loosened_by(head, "cpu"), head
    assert judged(made)[0] == "regression"
    gate(made, acceptances=[parse_acceptance("a limits noisy", "--accept")]).apply_accepted_limits()
    assert judged(made)[0] == "pass"


def test_a_stored_gate_of_format_1_keeps_its_verdict():
    made = case()
    for number, pair in enumerate(made.pairs):
        pair.head.seconds[0] += 4 * (number % 2)
    assert judged(made)[0] == "inconclusive"
    made.head.timing = "single steps"
    assert judged(made)[0] == "pass"


def test_a_bare_fraction_says_how_it_was_read(tmp_path, capsys):
    cli.build_parser("gate").parse_args(["gate", "--threshold", "0.2", "--memory-threshold", "5%"])
    assert capsys.readouterr().out.count("was read as 20%") == 1
    (tmp_path / "pyproject.toml").write_text("[tool.stepbench]\nthreshold = 0.2")
    assert "threshold = 0.2 was read as 20%" in settings.load(tmp_path).readings[0]


def test_on_a_full_disk_the_verdict_comes_before_the_error(tmp_path, capsys, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    saved = tmp_path / "gate.json"
    saved.write_text(json.dumps(verdict.document(gate(case(ratio=1.05)))))
    monkeypatch.setattr("os.fsync", full)
    assert cli.main(["gate", "--from", str(saved), "--json", str(tmp_path / "again.json")]) == 2
    printed = capsys.readouterr()
    assert "verdict: regression" in printed.out and "Saved" not in printed.out
    assert "No space left" in printed.err


def test_a_reader_that_leaves_early_costs_neither_the_record_nor_the_exit_code(workspace):
    workspace.write({"gate.json": json.dumps(verdict.document(gate(case(ratio=1.05))))})
    process = workspace.start("gate", "--from", "gate.json", "--json", "again.json")
    process.stdout.close()
    assert process.wait() == 1
    assert json.loads((workspace.root / "again.json").read_text())["verdict"] == "regression"


def test_a_regression_names_the_operators_that_grew():
    made = case(ratio=1.5)
    made.operator_seconds = {"base": {"mm": 0.5, "add": 0.1}, "head": {"mm": 0.9, "add": 0.11}}
    made.head.counts = {"operators": 7}
    lines = judged(made)[1]
    assert (lines["time"].details, lines["counts"].text) == (["mm: 500 ms -> 900 ms"], "operators 5 -> 7")


def test_a_changed_workload_is_no_change_in_speed():
    made = case(ratio=2)
    made.head.workload = {"batch": 8, "added": True}
    assert judged(made)[0] == "regression"
    made.head.workload = {"batch": 16}
    (judgement,) = verdict.judge(gate(made))
    assert (judgement.verdict, judgement.ratio) == ("inconclusive", None)
    assert "batch 8 -> 16" in judgement.lines[0].text


def test_an_acceptance_covers_its_benchmark_and_check_alone():
    accept = {"acceptances": [parse_acceptance("a time,removal a larger model", "commit abc")]}
    found, lines = judged(case(ratio=2), **accept)
    assert (found, lines["time"].status) == ("pass", "accepted")
    assert "accepted by commit abc: a larger model" in lines["time"].text
    assert judged(case("ab/c", ratio=2), **accept)[0] == "regression"
    assert judged(case(ratio=2, outputs=[0.0, 0.0]), **accept)[0] == "changed"
    for status, reason, expected in [("skipped", ABSENT, "pass"), ("error", "it crashed", "error")]:
        made = case()
        made.head.update({"status": status, "reason": reason})
        assert judged(made, **accept)[0] == expected
    with pytest.raises(BadInput, match="NAME CHECK"):
        parse_acceptance("a time", "--accept")


def test_exit_codes_take_precedence_in_order():
    failed = case()
    failed.head.status = "error"
    cases = [case(), case(pairs=1), case(ratio=2), case(outputs=[0.0, 0.0]), failed]
    assert [verdict.exit_code(verdict.judge(gate(*cases[:n]))) for n in range(1, 6)] == [0, 3, 1, 4, 2]


def test_a_saved_gate_is_judged_again(tmp_path):
    saved, again = tmp_path / "gate.json", tmp_path / "again.json"
    saved.write_text(json.dumps(verdict.document(gate(case(ratio=1.05)))))
    command = ["gate", "--from", str(saved), "--json", str(again)]
    assert cli.main(command) == 1
    assert json.loads(again.read_text()) == json.loads(saved.read_text())
    assert cli.main([*command, "--threshold", "10%"]) == 0
    assert cli.main([*command, "--accept", "a/b time intended"]) == 0
    assert json.loads(again.read_text())["acceptances"][0]["reason"] == "intended"


def test_a_commits_subject_stays_text(capsys):
    made = gate(case(ratio=2))
    assert "- base: `` main (0000000000): `x` <b>@you</b> | [a](b)?[2J ``" in gate_views.markdown(made)
    page = gate_views.page(made)
    assert "&lt;b&gt;@you" in page
    assert 'class="series0"' in page
    assert 'class="series1"' in page
    gate_views.show(made)
    assert "[a](b)?[2J" in capsys.readouterr().out


def test_calibration_concludes_from_its_rounds():
    def rounds(slowdown, *verdicts):
        return [calibration.Attempt("a", slowdown, 0.03, v, v, 1.0, None, 1.0, "") for v in verdicts]

    done = (
        rounds(0, "pass", "changed") + rounds(0.04, "regression", "inconclusive") + rounds(0.1, "regression")
    )
    alarms, smallest = calibration_view.conclusions(done)
    assert (alarms, smallest[-5:]) == ("a: 1 false alarm(s) in 2 no-op gates", ": 10%")


def test_thresholds_are_set_by_benchmark(tmp_path):
    text = '[tool.stepbench]\nthreshold = "5%"\nmemory-threshold = 10\n[tool.stepbench.benchmarks]\n'
    (tmp_path / "pyproject.toml").write_text(text + '"a/b".threshold = 0.01\na.threshold = 2')
    found = [settings.load(tmp_path).limits_for(name) for name in ("z", "a/c", "a/b/tuned")]
    assert found == [{"threshold": share, "memory-threshold": 0.1} for share in (0.05, 0.02, 0.01)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("treshold = 3", "nearest is 'threshold'"),
        ("threshold = 0.5", "ambiguous"),
        ("threshold = 1.03", "ambiguous"),
        ("threshold = '-1%'", "expected a percentage"),
        ("link = ['../x']", "not inside"),
        ("= 3", "line 2"),
    ],
)
def test_bad_settings_are_named(tmp_path, line, cause):
    (tmp_path / "pyproject.toml").write_text(f"[tool.stepbench]\n{line}")
    with pytest.raises(BadInput, match=cause):
        settings.load(tmp_path)


def test_junit_has_a_test_for_each_check_that_judged(tmp_path, capsys):
    crashed = case("a/crashed")
    crashed.head.update({"status": "error", "reason": "<boom> \x00\uffff &"})
    cases = [case("a/slow", ratio=1.05), case("a/noisy", ratio=1.05, noise=0.03), case("a/fine"), crashed]
    saved, report = tmp_path / "gate.json", tmp_path / "gate.xml"
    saved.write_text(json.dumps(verdict.document(gate(*cases, skipped={"a/card": "needs a GPU"}))))
    flags = ["--from", saved, "--junit", report, "--json", tmp_path / "again.json"]
    assert cli.main(["gate", *map(str, flags)]) == 2
    root = ElementTree.parse(report).getroot()
    tests = {(test.get("classname"), test.get("name")): test[0] for test in root.iter("testcase")}
    assert {name: found.tag for name, found in tests.items() if found.tag != "system-out"} == {
        ("a/slow", "time"): "failure",
        ("a/noisy", "time"): "failure",
        ("a/crashed", "run"): "error",
        ("a/card", "run"): "skipped",
    }
    assert [root.get(total) for total in ("failures", "errors", "skipped")] == ["2", "1", "1"]
    assert int(root.get("tests")) == len(tests)
    assert tests["a/slow", "time"].get("message").startswith("+5.0%")
    assert tests["a/noisy", "time"].get("type") == "inconclusive"
    assert tests["a/crashed", "run"].get("message") == "failed on head: <boom> ?? &"
    assert ("a/fine", "time") in tests and ("a/fine", "counts") not in tests
