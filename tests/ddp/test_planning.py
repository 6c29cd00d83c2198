"""The parts that need no ranks."""

import itertools
import math
import random

import pytest

from stepbench import cli
from stepbench.commands import ddp as command
from stepbench.ddp import balance, job
from stepbench.ddp.balance import Share, Speed
from stepbench.ddp.blame import Answer, blame
from stepbench.ddp.probe import MicroBatchCost, probe
from stepbench.errors import BadInput, StepError


def linear(rate, largest, fixed=0.0):
    return Speed([1, largest], [fixed + 1 / rate, fixed + largest / rate], 0)


def test_auto_gives_each_rank_its_speed_s_share_and_reaches_the_limit_over_equal():
    rates = (30, 21, 15)
    auto = balance.fastest(132, [linear(rate, 8) for rate in rates], True)
    assert [share.samples for share in auto] == [60, 42, 30]
    same = balance.equal(132, [8] * 3, True)
    assert same == [Share(4, 11)] * 3
    slowest = [max(s.samples / rate for s, rate in zip(x, rates, strict=True)) for x in (auto, same)]
    assert slowest[1] / slowest[0] == pytest.approx(66 / 45)


@pytest.mark.parametrize("seed", range(30))
def test_auto_finds_the_best_of_all_splits_within_each_rank_s_memory(seed):
    draw = random.Random(seed)
    ranks = [(draw.uniform(5, 30), draw.randint(2, 6), draw.uniform(0, 0.2)) for _ in range(3)]
    total = draw.randint(3, 24)

    def seconds(shares):
        return max(a * (fixed + m / rate) for (m, a, *_), (rate, _, fixed) in zip(shares, ranks, strict=True))

    ways = [[(m, a) for m in range(1, top + 1) for a in range(1, total // m + 1)] for _, top, _ in ranks]
    best = min(seconds(x) for x in itertools.product(*ways) if sum(m * a for m, a in x) == total)
    chosen = balance.fastest(total, [linear(*rank) for rank in ranks], True)
    assert sum(share.samples for share in chosen) == total
    assert all(share.micro_batch <= top for share, (_, top, _) in zip(chosen, ranks, strict=True))
    assert seconds(chosen) == pytest.approx(best)


@pytest.mark.parametrize("seed", range(30))
def test_a_short_last_micro_batch_lets_a_rank_take_any_number_of_samples(seed):
    draw = random.Random(seed)
    ranks = [(draw.uniform(5, 30), draw.randint(2, 6), draw.uniform(0, 0.2)) for _ in range(3)]
    total = draw.randint(3, 40)

    def seconds(counts):
        pairs = zip(counts, ranks, strict=True)
        return max(math.ceil(count / top) * fixed + count / rate for count, (rate, top, fixed) in pairs)

    splits = ((a, b, total - a - b) for a in range(1, total) for b in range(1, total - a))
    speeds = [linear(*rank) for rank in ranks]
    chosen = balance.fastest(total, speeds, True, short_last=True)
    assert sum(share.samples for share in chosen) == total
    assert all(
        share.last <= share.micro_batch <= top for share, (_, top, _) in zip(chosen, ranks, strict=True)
    )
    assert max(map(Speed.expected, speeds, chosen)) == pytest.approx(min(map(seconds, splits)))


def test_equal_shares_need_not_divide_where_the_last_micro_batch_may_be_short():
    assert balance.equal(34, [8, 8], True) == [Share(1, 17)] * 2
    assert balance.equal(33, [8, 8], True, short_last=True) == [Share(8, 3, 1), Share(8, 2, 8)]
    assert balance.equal(6, [8, 8], True, short_last=True) == [Share(3, 1, 3)] * 2


def test_without_accumulation_only_the_micro_batch_varies():
    assert balance.fastest(9, [linear(2, 8), linear(1, 8)], False) == [Share(6, 1), Share(3, 1)]
    assert balance.equal(9, [2, 2], False) == [Share(5, 1), Share(4, 1)]
    with pytest.raises(BadInput, match="17 does not fit"):
        balance.fastest(17, [linear(2, 8), linear(1, 8)], False)


@pytest.mark.parametrize(("room", "largest"), [(10_000, 8), (1690, 6), (1350, 3), (1100, 1)])
def test_the_probe_finds_the_largest_micro_batch_in_the_free_memory(room, largest):
    speed = probe(lambda size: MicroBatchCost(size / 10, 0.5, 1000 + 100 * size), 8, room)
    assert speed.sizes[-1] == largest and speed.sizes == sorted(speed.sizes)
    assert speed.seconds == [size / 10 for size in speed.sizes]


def test_the_probe_does_not_try_what_it_can_see_will_not_fit():
    tried = []
    probe(lambda size: tried.append(size) or MicroBatchCost(1, 1, 1000 + 100 * size), 8, 1690)
    assert tried == [2, 4, 6]


def test_the_probe_backs_off_from_running_out_of_memory():
    assert probe(lambda size: MicroBatchCost(1, 1, 0) if size <= 5 else None, 8, 1).sizes[-1] == 5
    with pytest.raises(StepError, match="not even a micro-batch of 1"):
        probe(lambda size: None, 8, 1)


def test_only_the_batch_options_are_split_by_rank():
    given = {"micro_batch": "8, 8,6", "accum": "2", "suppress": "8:2,9:4"}
    assert job.options_of(given, 2) == {"micro_batch": "6", "accum": "2", "suppress": "8:2,9:4"}


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"accum": "10,7"}, {}, "accum=10,7: 2 values for 3 rank"),
        ({"micro_batch": "8,0,6"}, {}, "at least 1"),
        ({"batch_size": "8,,6"}, {}, "whole numbers"),
        ({}, {"simulated_speeds": [3, 2]}, "--simulate-speeds: 2 values for 3"),
        ({}, {"global_batch": 9}, "needs --balance"),
        ({}, {"short_last": True}, "--short-last needs --balance"),
        ({}, {"global_batch": 2, "balance": "auto"}, "each of the 3 ranks needs a sample"),
    ],
)
def test_bad_lists(options, settings, message):
    with pytest.raises(BadInput, match=message):
        job.check_lists(options, job.RunSettings(**settings), 3)


def test_cards():
    assert job.choose_cards(2, None, 4) == ["cuda:0", "cuda:1"]
    assert job.choose_cards(3, [2, 0, 0], 4) == ["cuda:2", "cuda:0", "cuda:0"]
    for chosen, message in [(None, "3 ranks need 3 cards, and torch sees 2"), ([0, 1], "2 card.s. for 3")]:
        with pytest.raises(BadInput, match=message):
            job.choose_cards(3, chosen, 2)
    with pytest.raises(BadInput, match="--gpu 0,2: torch sees 2"):
        job.choose_cards(2, [0, 2], 2)


def devices(device, *flags):
    args = cli.build_parser("ddp").parse_args(["ddp", "name", "--share-gpu", *flags])
    return command._devices(args, device, args.nproc)


def test_share_gpu_puts_every_rank_on_one_card():
    assert devices("cuda") == ["cuda:0"] * 2
    assert devices("cuda:1", "--nproc", "3") == ["cuda:1"] * 3
    for arguments, message in [
        (["cpu"], "needs a GPU"),
        (["cuda", "--backend", "gloo"], "is for NCCL"),
        (["cuda", "--gpu", "0,1"], "not --gpu"),
    ]:
        with pytest.raises(BadInput, match=message):
            devices(*arguments)


BROKEN_PIPE = Answer("error", "connection closed by peer")
WAITING = Answer("stalled", "no progress", doing="in step 4", collectives=9)


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ([BROKEN_PIPE, None, BROKEN_PIPE], "rank 1 died or cannot be reached"),
        ([BROKEN_PIPE, Answer("crash", "killed", doing="in step 2")], "rank 1, in step 2: killed"),
        ([Answer("memory", "full"), BROKEN_PIPE, Answer("memory", "full")], "ranks 0, 2, starting: full"),
        ([Answer("input", "no such file")] * 2, "no such file"),
        ([WAITING, WAITING, Answer("running", doing="in step 4", collectives=8)], "rank 2 hung in step 4"),
        ([WAITING, Answer("running", collectives=9, silent=True)], "rank 1 hung"),
        (
            [Answer("running", idle=True), Answer("stalled", doing="running alone")],
            "rank 1 hung running alone",
        ),
    ],
)
def test_the_rank_at_fault_is_named_and_not_those_that_it_took_with_it(answers, message):
    assert blame(answers).message.startswith(message)


def test_nobody_is_blamed_for_a_run_that_finished():
    assert blame([Answer("done")] * 2) is None
