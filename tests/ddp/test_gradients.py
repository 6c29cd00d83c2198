import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
SKIPPED_TOGETHER = {"moved": [True, False, True], "check": [0, None]}


def run_ranks(folder, device, backend="gloo", worlds=(2, 3)):
    """Each rank's findings, by the number of ranks."""
    environment = os.environ | {"PYTHONPATH": str(HERE.parent.parent), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, HERE / "ranks.py", folder, device, backend, *map(str, worlds)]
    subprocess.run(command, env=environment, check=True)
    return {n: [json.loads((folder / f"{n}-{rank}.json").read_text()) for rank in range(n)] for n in worlds}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return run_ranks(tmp_path_factory.mktemp("ranks"), "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "world"), [("gloo", 2), ("nccl", 2), ("nccl", 3)])
def test_ranks_that_share_a_card_train_as_one_process_does(tmp_path, backend, world):
    """MicroPLLM is in bf16 here, and `tuned` replays its graphs."""
    names = ("reference", "tuned", "gather", "bf16 gradients", "mixed paths")
    for ranks in run_ranks(tmp_path, "cuda:0", backend, [world]).values():
        for rank in ranks:
            print(rank)
            for variant in (rank[name] for name in names if name in rank):
                assert max(variant["errors"]) < 0.02
                assert variant["exchanges"] == [1, 1, 1] and variant["check"] == [0, None]
            assert rank["overflow"] == 3 * [SKIPPED_TOGETHER]
            for variant in rank.get("detector", []):
                assert variant["check"] == [0, None] and min(variant["losses"]) > 0
                assert variant["error"] < 0.02


@pytest.mark.parametrize("variant", ["reference", "tuned", "replayed", "gather"])
@pytest.mark.parametrize("world", [2, 3])
def test_unequal_ranks_get_the_gradient_of_the_joined_batch_in_one_round(found, world, variant):
    for rank in found[world]:
        assert max(rank[variant]["errors"]) < 1e-5
        assert rank[variant]["exchanges"] == [1, 1, 1]
        assert rank[variant]["check"] == [0, None]
        for ours, single in rank[variant]["losses"]:
            assert ours == pytest.approx(single, rel=1e-6)


@pytest.mark.parametrize("world", [2, 3])
def test_an_overflow_of_fp16_on_one_rank_skips_that_step_on_all(found, world):
    for rank in found[world]:
        assert rank["overflow"] == 3 * [SKIPPED_TOGETHER]


def test_scaled_gradients_are_not_added_to_unscaled_ones(found):
    for rank in found[3]:
        assert "only 1 of the ranks run in fp16" in rank["mixed precisions"]


def test_a_ranks_own_buckets_are_not_added_to_the_wrappers(found):
    for rank in found[3]:
        assert "only 1 of the ranks sum their own gradients" in rank["mixed buckets"]


def test_bf16_gradients_are_half_the_size_and_leave_the_weights_equal(found):
    for rank in found[3]:
        halved = rank["bf16 gradients"]
        assert 1e-4 < halved["errors"][0] < 2**-7  # a few roundings of 2 ** -9 each
        assert halved["check"] == [0, None]
        assert 2 * halved["sent"] == rank["tuned"]["sent"] and halved["all_reduce"] > 0


def test_the_detector_trains_with_a_rank_that_has_no_boxes(found):
    for variant in (*found[2][0]["detector"], *found[2][1]["detector"]):
        assert variant["error"] < 1e-5 and min(variant["losses"]) > 0
        assert variant["check"] == [0, None]
        assert variant["exchanges"] == 2  # the counts of boxes, and the gradients


@pytest.mark.parametrize("world", [2, 3])
def test_the_check_catches_a_bypassed_all_reduce(found, world):
    for rank in found[world]:
        assert rank["none"]["check"] == [0, None]
        spread, fault = rank["bypass"]["check"]
        assert spread > 0.001
        assert "weight_spread" in fault and "must call the wrapper" in fault


def test_a_bypass_is_caught_even_where_the_weights_stay_equal(found):
    spread, fault = found[2][0]["bypass on the same data"]["check"]
    assert spread == 0 and "exactly one all-reduce" in fault


def test_the_check_sees_one_bit_of_the_last_parameter_and_a_nan(found):
    for rank in found[3]:
        spread, fault = rank["one bit"]["check"]
        assert 0 < spread < 1e-6 and "1.bias" in fault
        assert rank["nan"]["check"] == [None, "the parameter 1.bias is not finite"]


def test_ranks_draw_different_random_numbers(found):
    assert len({rank["none"]["draw"] for rank in found[3]}) == 3
