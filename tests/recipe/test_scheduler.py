import dataclasses
import time
from pathlib import Path

import pytest

from stepbench.compare.comparison import Comparison, Observed, Pair
from stepbench.core.project import Project
from stepbench.core.record import Result
from stepbench.core.side import Side
from stepbench.measure.catalog import Entry
from stepbench.measure.timing import Schedule
from stepbench.tune.recipe import running
from stepbench.tune.recipe import scheduler as scheduling
from stepbench.tune.recipe.evidence import Evidence
from stepbench.tune.recipe.switches import PLAIN, DeclaredSwitch, SwitchSet

A, B, C, D = (frozenset(name) for name in "abcd")
ALONE = [(PLAIN, head) for head in (A, B, C, D)]


@pytest.fixture
def scheduler(monkeypatch):
    monkeypatch.setattr(scheduling, "cores", lambda: range(16))
    items = {name: DeclaredSwitch(name, {name: "true"}) for name in "abcd"}
    switches = SwitchSet(Entry("toy/train"), Side(Project(Path())), items, {"device": {"bytes": 80 << 30}})
    return scheduling.Scheduler(switches, Evidence(1e-3), Path("scratch"))


def measured(scheduler, question, gibibytes):
    results = (Result("toy/train", memory={"reserved": gibibytes << 30}) for _ in question)
    scheduler.evidence.comparisons[question] = Comparison(
        *results, [Pair(Observed([1.0]), Observed([1.0]), 1)]
    )


def test_a_round_takes_the_sides_that_fit(scheduler):
    assert scheduler.choose(ALONE, 12) == ALONE[:1]  # no side's memory is known yet
    measured(scheduler, ALONE[0], 14)
    assert scheduler.choose(ALONE, 12) == ALONE[:3]
    assert scheduler.choose(ALONE, 3) == ALONE[:2]
    assert scheduler.choose(ALONE, 0) == ALONE[:1]


def test_a_question_that_failed_in_a_shared_round_gets_a_pair_of_its_own(scheduler):
    measured(scheduler, ALONE[0], 1)
    scheduler.evidence.comparisons[ALONE[1]] = Comparison(Result("base"), Result("head"))
    scheduler.missed[ALONE[1]] = 1
    assert scheduler.choose(ALONE, 12) == [ALONE[0], *ALONE[2:]]
    assert scheduler.choose(ALONE[1:], 12) == [ALONE[1]]
    measured(scheduler, ALONE[1], 1)
    assert scheduler.choose(ALONE, 12) == ALONE
    scheduler.missed[ALONE[1]] = 2
    assert scheduler.choose(ALONE[1:], 12) == [ALONE[1]]


def test_a_reported_compile_starts_from_empty_caches_and_any_other_from_its_opponents(scheduler):
    def caches(questions, priced):
        participants = scheduler.participants(questions, priced)
        return {
            side: participant.side.environment["TRITON_CACHE_DIR"]
            for side, participant in participants.items()
        }

    first = caches(ALONE, ALONE)
    assert len(set(first.values())) == 5
    measured(scheduler, ALONE[0], 1)
    assert caches(ALONE[:1], ALONE)[A] == first[A]
    assert caches([(A, A | B)], ALONE)[A | B] == first[A]
    scheduler.alone[A | B] = "never"
    assert caches([(PLAIN, A | B)], [(PLAIN, A | B)])[A | B] not in first.values()
    assert scheduler.alone[A | B] == "first steps"


def test_a_new_sides_memory_is_guessed_from_its_largest_known_part(scheduler):
    measured(scheduler, ALONE[1], 30)
    measured(scheduler, (C, A), 10)
    on_a, on_b = ([(base, base | other) for other in (C, D)] for base in (A, B))
    assert (scheduler.choose(on_a, 12), scheduler.choose(on_b, 12)) == (on_a, on_b[:1])


def test_only_a_reported_compile_and_a_tuners_relatives_wait_for_the_card(scheduler):
    scheduler.participants([ALONE[1]], ALONE)
    scheduler.alone[B] = "always"
    participants = scheduler.participants([(A, A | C), (B, B | C), ALONE[3]], ALONE)
    waiting = {side for side, participant in participants.items() if participant.alone != "if it tunes"}
    assert waiting == {B, B | C, PLAIN, D}


def test_a_script_with_a_switch_that_tunes_waits_for_the_card_from_its_first_start(scheduler):
    scheduler.switches.plain = dataclasses.replace(scheduler.switches.plain, script=["python", "train.py"])
    scheduler.alone[B] = "always"
    participants = scheduler.participants([(A, A | B), (A, A | C)], [])
    assert [side for side, participant in participants.items() if participant.alone == "always"] == [A | B]


def test_a_side_that_tuned_in_a_shared_round_starts_again_alone_with_empty_caches(scheduler):
    questions = [(A, A | B), (A, A | C)]
    before = scheduler.participants(questions, [])
    before[A].alone, before[A | B].alone, before[A | C].alone = "never", "always", "always"
    before[A | C].observed.seconds = [1.0]  # it was known in time, and had the card
    scheduler.learn(before)
    after = scheduler.participants(questions, [])
    assert [participant.alone for participant in after.values()] == ["never", "always", "always"]
    assert [side for side in after if after[side].side != before[side].side] == [A | B]


@pytest.mark.parametrize(("budget", "expected"), [(1000, 3), (140, 2), (20, 1)])
def test_a_resumed_recipes_first_round_is_as_large_as_the_budget_allows(scheduler, budget, expected):
    measured(scheduler, ALONE[0], 1)
    scheduler.evidence.comparisons[ALONE[0]].pairs[0].wall_seconds = 30
    scheduler.switches.plain = dataclasses.replace(scheduler.switches.plain, device="cpu")

    def stop(questions):
        raise StopIteration(questions)

    with pytest.raises(StopIteration) as stopped:
        running.run(
            scheduler.switches,
            scheduler.evidence,
            None,
            Schedule(),
            time.monotonic() + budget,
            stop,
            stop,
            False,
        )
    assert stopped.value.value == ALONE[1 : 1 + expected]
