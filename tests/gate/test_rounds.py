"""Several sides in one round, and who may prepare beside whom."""

import dataclasses
import itertools
import json
import sys
import textwrap
import time

import pytest

from stepbench.compare import turns
from stepbench.compare.comparison import Comparison, Observed, Pair
from stepbench.compare.paired import Comparer
from stepbench.compare.rounds import Participant, Round
from stepbench.core.record import Result
from stepbench.measure.timing import Schedule

BENCHMARK = "toy/train"
SUITE = """
    import itertools, json, os, threading, time, torch, stepbench
    from dataclasses import dataclass

    @dataclass
    class Options:
        name: str = ""
        pause: float = 0.02

    @stepbench.benchmark(options=Options, warmup=0)
    def train(ctx):
        name, steps = ctx.options.name, itertools.count()

        def spend(phase, seconds):
            start = time.time()
            time.sleep(seconds)
            with open(os.environ["LOG"], "a") as log:
                log.write(json.dumps([name, phase, start, time.time()]) + "\\n")

        def run():
            step = next(steps)
            spend("timed" if step else "warm-up", ctx.options.pause)
            assert name != "late" or step < 4
            torch.backends.cudnn.benchmark = "tuner" in name

        assert name != "broken"
        torch.backends.cudnn.benchmark = name == "tuner"
        if "threaded" in name:
            threading.Thread(target=time.sleep, args=[600], daemon=True).start()
        if name == "compiler":
            torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
        spend("set-up", 0.5)
        return stepbench.Step(run)
"""
SCRIPT = """
    import itertools, json, os, time, torch

    name = os.environ["NAME"]
    torch.backends.cudnn.benchmark = name == "tuner"
    if torch.cuda.is_available():
        torch.cuda.init()
    else:  # what that would run first
        for call, _ in torch.cuda._queued_calls:
            if call.__module__.startswith("stepbench"):
                call()
    start = time.time()
    time.sleep(0.5)
    with open(os.environ["LOG"], "a") as log:
        log.write(json.dumps([name, "first step", start, time.time()]) + "\\n")
    optimiser = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    while True:
        optimiser.step()
"""


@pytest.fixture
def participant(side, tmp_path):
    def make(name, pause=0.02, alone="always"):
        options, environment = {"name": name, "pause": str(pause)}, {"LOG": str(tmp_path / "log")}
        return Participant(
            dataclasses.replace(side, options=options, environment=environment), Result(name), alone
        )

    return make


def spans(tmp_path):
    return [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]


def overlapping(tmp_path):
    return {
        (name, phase)
        for (name, phase, start, end), other in itertools.permutations(spans(tmp_path), 2)
        if start < other[3] and other[2] < end
    }


def compare(launcher, *pairs):
    matches = [(Comparison(Result("base"), Result("head")), base, head) for base, head in pairs]
    Comparer(Schedule(), 0.08, launcher, look_seconds=0.5, looks_at_every_step=False).add_pairs(matches)
    return [comparison for comparison, _, _ in matches]


def test_a_shared_round_shares_its_base_and_goes_on_without_a_side_that_fails(
    participant, launcher, tmp_path
):
    base = participant("base")
    slow, broken, same = compare(
        launcher, *((base, h) for h in (participant("slow", 0.08), *map(participant, ("broken", "same"))))
    )
    assert slow.ratio() > 2 > same.ratio() and slow.pairs[0].base == same.pairs[0].base
    assert slow.head.seconds == slow.pairs[0].head.seconds and same.base.seconds == same.pairs[0].base.seconds
    assert (broken.pairs, broken.head.status) == ([], "ok")  # only a pair of its own can convict it
    turns = [name for name, phase, _, _ in spans(tmp_path) if phase == "timed"]
    blocks = [turns[start : start + 6] for start in range(0, len(turns), 6)]
    assert len(blocks) >= 3 and all(block == block[::-1] and len(set(block)) == 3 for block in blocks)


def test_later_pairs_get_ready_together_and_are_timed_one_by_one(participant, launcher, tmp_path):
    comparison = Comparison(Result("base"), Result("head"), [Pair(Observed([0.02]), Observed([0.06]), 1)])
    comparer = Comparer(Schedule(), 0.08, launcher)
    pairs = [(participant(f"{n} base"), participant(f"{n} head", 0.06)) for n in (1, 2)]
    comparer.add_later_pairs(comparison, pairs)
    assert len(comparison.pairs) == 3 and min(comparison.log_ratios()) > 0.7
    turns = [name for name, phase, _, _ in spans(tmp_path) if phase == "timed"]
    assert [number for number, _ in itertools.groupby(name[0] for name in turns)] == ["1", "2"]
    assert (turns[0], turns[-1]) == ("1 head", "2 base")
    comparer.add_later_pairs(comparison, [pairs[0], (participant("base"), participant("broken"))])
    assert len(comparison.pairs) == 3 and comparison.measurable


def test_a_pair_in_waiting_sets_up_with_the_others_and_steps_after_them(
    participant, launcher, tmp_path, monkeypatch
):
    monkeypatch.setattr(Round, "_prepare_on_a_cpu", Round._prepare_on_a_gpu)
    comparison = Comparison(Result("base"), Result("head"), [Pair(Observed([0.02]), Observed([0.06]), 1)])
    comparer = Comparer(Schedule(), 0.08, launcher)
    pairs = [
        (participant(f"{n} base", 0.02, "never"), participant(f"{n} head", 0.06, "never")) for n in (1, 2)
    ]
    comparer.add_later_pairs(comparison, pairs, at_once=1)
    assert len(comparison.pairs) == 3 and min(comparison.log_ratios()) > 0.7
    phases = [phase for _, phase, _, _ in spans(tmp_path)]
    assert phases[: phases.index("timed")].count("set-up") == 4
    stepping = [name[0] for name, phase, _, _ in spans(tmp_path) if phase != "set-up"]
    assert stepping == sorted(stepping)
    comparer.add_later_pairs(comparison, [pairs[0], (participant("base"), participant("broken"))], at_once=1)
    assert len(comparison.pairs) == 3 and comparison.measurable


def test_a_failure_during_timing_leaves_no_pair(participant, launcher):
    base = participant("base")
    assert [
        found.pairs for found in compare(launcher, (base, participant("late")), (base, participant("same")))
    ] == [
        [],
        [],
    ]


def test_quick_sides_are_not_timed_in_a_slow_ones_short_turns(participant, launcher):
    base = participant("base", 0)
    slow, quick = compare(launcher, (base, participant("slow", 0.05)), (base, participant("quick", 0)))
    assert (len(slow.pairs), len(quick.pairs)) == (1, 0)


@pytest.mark.parametrize(
    ("paces", "steps"), [([0.2], 3), ([0.2, 0.1], 3), ([0.2, 0.05], 5), ([0.2, 0.001], 12)]
)
def test_a_slow_side_takes_longer_turns_for_the_sake_of_quick_ones(participant, paces, steps):
    sides = [participant("side") for _ in paces]
    for side, pace in zip(sides, paces, strict=True):
        side.pace = pace
    assert turns.AT_THE_POWER_LIMIT.steps([(side, side) for side in sides]) == steps


def test_steps_with_threads_share_their_first_look(participant, launcher):
    base = participant("threaded base")
    slow, same = compare(launcher, (base, participant("slow", 0.06)), (base, participant("same")))
    assert slow.look.base is same.look.base and len(slow.pairs) == len(same.pairs) == 1
    assert slow.look.log_ratio() > 0.7 > same.look.log_ratio()


def test_on_a_gpu_whoever_may_tune_kernels_has_the_card_to_itself(
    participant, launcher, tmp_path, monkeypatch
):
    monkeypatch.setattr(Round, "_prepare_on_a_cpu", Round._prepare_on_a_gpu)
    given = {"known": "never", "new": "first steps", "tuner": "always", "compiler": "first steps"}
    participants = {name: participant(name, 0.2, alone) for name, alone in given.items()}
    with Round(list(participants.values()), Schedule(), launcher) as round_:
        round_.prepare()
        assert [each.result.name for each in round_.sides] == ["known", "new", "tuner"]
    assert [each.alone for each in participants.values()] == ["never", "never", "always", "always"]
    assert overlapping(tmp_path) - {("compiler", "set-up")} == {("known", "set-up"), ("new", "set-up")}


def test_on_a_gpu_sides_compile_together_unless_they_tune_kernels(
    participant, launcher, tmp_path, monkeypatch
):
    monkeypatch.setattr(Round, "_prepare_on_a_cpu", Round._prepare_on_a_gpu)
    participants = [participant(name, 0.3, "if it tunes") for name in ("one", "other", "tuner", "late tuner")]
    with Round(participants, Schedule(), launcher) as round_:
        round_.prepare()
        assert round_.sides == participants[:3]
    assert [each.alone for each in participants] == ["never", "never", "always", "always"]
    together = {name for name, phase in overlapping(tmp_path) if phase == "warm-up"}
    assert together == {"one", "other", "late tuner"}


def test_in_a_pair_nobody_risks_being_dropped(participant, launcher, tmp_path, monkeypatch):
    monkeypatch.setattr(Round, "_prepare_on_a_cpu", Round._prepare_on_a_gpu)
    participants = [participant(name, 0.2, "if it tunes") for name in ("one", "late tuner")]
    with Round(participants, Schedule(), launcher) as round_:
        round_.prepare()
        assert round_.sides == participants
    assert {phase for _, phase in overlapping(tmp_path)} <= {"set-up"}


@pytest.mark.parametrize(("other", "set_ups"), [("other", 2), ("tuner", 4)])
def test_a_first_pair_sets_up_together_and_again_in_turn_if_it_may_have_tuned(
    participant, launcher, tmp_path, monkeypatch, other, set_ups
):
    monkeypatch.setattr(Round, "_prepare_on_a_cpu", Round._prepare_on_a_gpu)
    with Round(
        [participant(name, 0.2, "untried") for name in ("one", other)], Schedule(), launcher
    ) as round_:
        round_.prepare()
    assert overlapping(tmp_path) == {("one", "set-up"), (other, "set-up")}
    assert [phase for _, phase, _, _ in spans(tmp_path)].count("set-up") == set_ups


def test_on_a_gpu_a_script_that_tunes_takes_its_first_step_alone(side, launcher, tmp_path, monkeypatch):
    monkeypatch.setattr(Round, "_prepare_on_a_cpu", Round._prepare_scripts_on_a_gpu)
    (side.project.root / "train.py").write_text(textwrap.dedent(SCRIPT))

    def script(name, alone):
        # A cache's folder is written for real.
        environment = {"NAME": name, "LOG": str(tmp_path / "log"), "TORCH_HOME": str(tmp_path)}
        command = [sys.executable, "train.py"]
        return Participant(
            dataclasses.replace(side, script=command, environment=environment), Result(name), alone
        )

    known, tuner, other = script("known", "always"), script("tuner", "untried"), script("other", "untried")
    start = time.time()
    with Round([tuner, other, known], Schedule(warmup=4), launcher) as round_:
        round_.prepare()
    *together, again, last = spans(tmp_path)
    assert sorted(span[0] for span in together) == ["other", "tuner"]
    assert (again[0], last[0]) == ("tuner", "known") and again[3] < last[2]
    assert (tuner.alone, other.alone) == ("always", "never")
    # The wait for its turn is no part of a script's start.
    assert known.result.first_step_seconds < last[2] - start - 1
