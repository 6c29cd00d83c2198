"""The search, on a made-up machine whose every figure is known."""

import math
import random
from pathlib import Path

import pytest

from stepbench.compare.comparison import Comparison, Observed, Pair
from stepbench.core.project import Project
from stepbench.core.record import Result
from stepbench.core.side import Side
from stepbench.measure import environment
from stepbench.measure.catalog import Entry
from stepbench.report import recipe_views
from stepbench.tune.recipe.evidence import Evidence
from stepbench.tune.recipe.findings import findings
from stepbench.tune.recipe.search import Search
from stepbench.tune.recipe.switches import DeclaredSwitch, SwitchSet


def switch(name, option=None, **more):
    return DeclaredSwitch(name, {option: name} if option else {name: "true"}, **more)


def product(factors):
    return lambda on: math.prod(factors.get(name, 1) for name in on)


def explore(items, seconds, *, memory=None, loss=None, cap=None, noise=0.001, seed=0, most=1000, **more):
    """`more` may hold `start_up`, `items_a_step` and `fails`, functions of what is on, `alone_first`,
    and `rounds`: a list that gets each round's questions, all of which are then measured."""
    switches = SwitchSet(Entry("toy/train"), Side(Project(Path())), {each.name: each for each in items})
    evidence, generator = Evidence(1e-3), random.Random(seed)

    def result(on):
        made = Result("toy/train", memory={"peak": int(100 * (memory(on) if memory else 1))})
        made.items = more.get("items_a_step", product({}))(on)
        made.first_step_seconds = seconds(on) + more.get("start_up", lambda on: 0)(on)
        if more.get("fails", lambda on: False)(on):
            made.status, made.reason = "error", "boom"
        return made

    def trial(on):
        return Observed(
            [seconds(on) * math.exp(generator.gauss(0, noise))], outputs=[loss(on) if loss else 2.0]
        )

    for _ in range(most):
        if not (questions := Search(switches, evidence, cap).next_questions(more.get("alone_first", False))):
            break
        more.get("rounds", []).append(questions)
        for question in questions if "rounds" in more else questions[:1]:
            comparison = evidence.comparisons.setdefault(question, Comparison(*map(result, question)))
            if comparison.measurable:
                comparison.pairs.append(pair := Pair(*map(trial, question), block=1))
                comparison.base.seconds += pair.base.seconds
                comparison.head.seconds += pair.head.seconds
    found = findings(Search(switches, evidence, cap))
    assert found.complete or most < 1000
    return found, {row.name: row for row in found.switches}


def enabled(found):
    return {row.name for row in found.switches if row.enabled}


def test_each_row_has_the_true_gain_and_the_steps_that_repay_its_compile():
    found, rows = explore(
        [switch("compile"), switch("idle"), switch("slow")],
        product({"compile": 0.5, "slow": 1.1}),
        start_up=lambda on: 3 + 60 * ("compile" in on),
    )
    assert found.options == {"compile": "true"}
    low, high = rows["compile"].measured_gain.interval
    assert 1.97 < low < 2 < high < 2.03
    assert rows["compile"].compile_seconds == pytest.approx(60, abs=0.1)
    assert rows["compile"].steps_to_repay == pytest.approx(120, rel=0.01)
    assert (rows["slow"].note, rows["slow"].steps_to_repay) == ("slower", None)
    assert rows["idle"].measured_gain.interval and not rows["idle"].enabled


@pytest.mark.parametrize(
    ("set_up", "first_step", "wanted"),
    [(9, 9.6, 0), (2, 62.6, 60), (9, 69.6, 60), (None, 64.6, 60)],
    ids=["slow imports", "quick imports", "slow imports and compiling", "compiled before the optimiser"],
)
def test_a_scripts_imports_are_not_taken_for_compiling(set_up, first_step, wanted):
    def started(set_up, first_step):
        times = {"setup_seconds": set_up, "first_step_seconds": first_step, "seconds": [0.1]}
        return Result("script", script=["python", "train.py"], **times)

    pair = Pair(Observed([0.1]), Observed([0.1]), block=1)
    question = frozenset(), frozenset({"switch"})
    evidence = Evidence(1e-3, {question: Comparison(started(4, 4.6), started(set_up, first_step), [pair])})
    assert evidence.compile_seconds(*question) == pytest.approx(wanted, abs=1e-9)


def test_a_far_slower_switch_gets_one_pair():
    _, rows = explore([switch("crawl"), switch("slow")], product({"crawl": 20, "slow": 1.5}))
    assert [(row.measured_gain.pairs, row.note) for row in rows.values()] == [(1, "slower"), (4, "slower")]


def test_a_switch_that_pays_only_once_the_rest_is_fast_is_found():
    found, rows = explore(
        [switch("fused"), switch("bf16")], lambda on: (10 if "bf16" in on else 100) - 0.5 * ("fused" in on)
    )
    assert enabled(found) == {"fused", "bf16"}
    assert rows["fused"].measured_gain.speed_up < 1.01 < rows["fused"].gain_in_combination.interval[0]
    assert found.best.measured_gain.speed_up == pytest.approx(100 / 9.5, rel=0.01)


def test_leaving_out_drops_a_switch_that_later_ones_made_redundant():
    def seconds(on):
        return 3 if {"a", "b"} <= on else product({"first": 0.6, "a": 0.8, "b": 0.9})(on) * 10

    found, _ = explore([switch("first"), switch("a"), switch("b")], seconds)
    assert enabled(found) == {"a", "b"}


def test_of_alternatives_the_best_is_kept_with_what_it_needs():
    items = [
        switch("bf16"),
        switch("flash", "attention", needs=["bf16"]),
        switch("cudnn", "attention", needs=["bf16"]),
    ]
    found, rows = explore(items, product({"bf16": 1.05, "flash": 0.7, "cudnn": 0.6}))
    assert found.options == {"bf16": "true", "attention": "cudnn"}
    assert rows["flash"].measured_gain.speed_up == pytest.approx(1 / 0.7, rel=0.01)
    assert rows["flash"].how_to_enable == "-u bf16=true -u attention=flash"
    assert rows["flash"].note == "cudnn was chosen instead"


def test_a_gain_in_combination_says_whose_it_is():
    items = [
        switch("fused"),
        switch("graph", "compile", needs=["fused"]),
        switch("compile", "compile"),
        switch("other"),
    ]
    found, rows = explore(items, product({"graph": 0.2, "compile": 0.5, "other": 0.9}))
    assert rows["fused"].gain_in_combination.speed_up == pytest.approx(5, rel=0.01)
    assert [(row.shared_with, row.in_place_of) for row in rows.values()] == [
        (["graph"], []),
        ([], []),
        ([], ["graph"]),
        ([], []),
    ]
    page = recipe_views.page(found, environment.describe(Project(Path.cwd())))
    assert "fused: ^ shared with graph" in page and "compile: ^ in place of graph" in page
    assert page.count(")^") == 2


def test_changed_results_are_never_recommended_nor_small_changes_that_add_up():
    found, rows = explore(
        [switch("wrong"), switch("after", needs=["wrong"]), switch("a"), switch("b")],
        product({"wrong": 0.1, "after": 0.5, "a": 0.5, "b": 0.6}),
        loss=product({"wrong": 1.1, "a": 1.0007, "b": 1.0007}),
    )
    assert enabled(found) == {"a"}
    assert [rows[name].results for name in rows] == ["changed", "changed", "same", "same"]
    assert rows["b"].note.startswith("changes results in combination")


def test_failures_are_shown_and_the_rest_goes_on():
    found, rows = explore(
        [switch("broken"), switch("after", needs=["broken"]), switch("a"), switch("b")],
        product({"a": 0.5, "b": 0.6}),
        fails=lambda on: "broken" in on or {"a", "b"} <= on,
    )
    assert enabled(found) == {"a"}
    assert (rows["broken"].status, rows["broken"].note) == ("error", "boom")
    assert rows["after"].note == "needs broken, which did not run"
    assert rows["b"].note == "fails in combination: boom"


@pytest.mark.parametrize(
    ("cap", "expected"),
    [
        (None, {"hungry", "quick"}),
        (200, {"hungry", "quick"}),
        (120, {"hungry", "quick", "checkpointing"}),
        (60, {"quick", "checkpointing"}),
        (10, {"quick", "checkpointing"}),
    ],
)
def test_checkpointing_is_recommended_only_where_a_cap_calls_for_it(cap, expected):
    found, _ = explore(
        [switch("checkpointing", for_memory=True), switch("hungry"), switch("quick")],
        product({"checkpointing": 1.3, "hungry": 0.5, "quick": 0.9}),
        memory=product({"checkpointing": 0.5, "hungry": 1.5}),
        cap=cap,
    )
    assert enabled(found) == expected
    assert found.fits == (cap != 10)


def test_a_gain_is_in_items_a_second():
    _, rows = explore([switch("half")], product({"half": 0.6}), items_a_step=product({"half": 0.5}))
    assert rows["half"].measured_gain.speed_up == pytest.approx(0.5 / 0.6, rel=0.01)


def test_a_short_budget_gives_a_provisional_recipe():
    found, rows = explore([switch("a"), switch("b")], product({"a": 0.5, "b": 0.6}), most=5)
    assert not found.complete and enabled(found) == {"a", "b"}
    assert found.best.measured_gain.interval is rows["a"].measured_gain.interval is None


def test_the_best_so_far_has_an_estimate_until_it_has_met_the_plain_step():
    items, seconds = [switch("a"), switch("b")], product({"a": 0.5, "b": 0.6})
    before, after = (explore(items, seconds, most=most)[0] for most in (3, 4))
    assert (before.best.measured_gain, after.estimate) == (None, None)
    assert (before.estimate, after.best.measured_gain.speed_up) == pytest.approx((1 / 0.3, 1 / 0.3), rel=0.01)
    assert "about 3.3" in recipe_views.page(before, environment.describe(Project(Path.cwd())))


def test_a_gain_on_top_of_a_refused_switch_counts_until_it_is_measured_without_it():
    def seconds(on):
        alone = {"compile": 0.6, "layout": 0.7, "bf16": 0.9}
        return product({"compile": 0.6, "bf16": 0.5} if "compile" in on else alone)(on)

    items = [switch(name) for name in ("compile", "layout", "bf16")]
    early, rows = explore(items, seconds, most=2, rounds=[])
    assert enabled(early) == {"compile", "layout", "bf16"}
    assert (early.estimate, rows["bf16"].gain_in_combination.speed_up) == pytest.approx(
        (1 / 0.3, 2), rel=0.01
    )
    assert enabled(explore(items, seconds, rounds=[])[0]) == {"compile", "bf16"}


@pytest.mark.slow
def test_noise_seldom_gets_an_idle_switch_recommended():
    items = [switch("real"), *(switch(f"idle{n}") for n in range(4))]
    chosen = [enabled(explore(items, product({"real": 0.7}), noise=0.02, seed=s)[0]) for s in range(15)]
    assert all("real" in names for names in chosen)
    assert sum(len(names) - 1 for names in chosen) <= 0.05 * 4 * 15


def test_alone_first_gives_the_intervals_sooner_and_the_same_recipe():
    items, seconds = [switch("a"), switch("b"), switch("c")], product({"a": 0.5, "b": 0.8, "c": 1.1})
    for alone_first in (False, True):
        _, rows = explore(items, seconds, most=12, alone_first=alone_first)
        assert all(row.measured_gain.interval for row in rows.values()) == alone_first
        assert enabled(explore(items, seconds, alone_first=alone_first)[0]) == {"a", "b"}


def test_one_pair_does_not_call_a_switch_slower():
    _, rows = explore([switch("near"), switch("far")], product({"near": 1.03, "far": 3}), most=2)
    assert (rows["near"].note, rows["far"].note) == ("too few pairs to tell", "slower")


def test_a_switch_that_one_pair_rules_out_in_combination_is_called_slower():
    found, rows = explore([switch("quick"), switch("slow")], product({"quick": 0.5, "slow": 1.2}))
    assert found.complete and rows["slow"].gain_in_combination.pairs == 1
    assert rows["slow"].note == "slower"


def test_the_trials_that_are_likely_to_follow_are_asked_together():
    def seconds(on):
        late = {"big": 0.5, "second": 0.7, **({"late": 0.9, "later": 0.95} if "big" in on else {})}
        return product({"late": 0.99, "later": 0.995, "slow": 1.05} | late)(on)

    items, rounds = [switch(name) for name in ("big", "second", "late", "later", "slow")], []
    assert enabled(explore(items, seconds, rounds=rounds)[0]) == enabled(explore(items, seconds)[0])
    added = [[(len(base), *head - base) for base, head in questions] for questions in rounds[1:3]]
    assert added == [[(1, "second"), (2, "late"), (2, "later"), (2, "slow")], [(3, "later"), (4, "slow")]]


def test_the_results_compile_time_is_not_taken_from_a_worker_that_reused_its_switchs_caches():
    compiled = set()

    def start_up(on):
        cold = "compile" in on and on not in compiled
        compiled.add(on)
        return 60 * cold

    items = [switch("bf16"), switch("compile", needs=["bf16"])]
    found, rows = explore(items, product({"bf16": 0.9, "compile": 0.5}), start_up=start_up)
    assert enabled(found) == {"bf16", "compile"}
    assert (found.best.compile_seconds, rows["compile"].compile_seconds) == pytest.approx((60, 60), abs=0.1)
    assert found.best.steps_to_repay == pytest.approx(60 / 0.55, rel=0.01)
