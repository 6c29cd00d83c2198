import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent


def run_ranks(folder, device):
    """Each rank's findings, by the number of ranks."""
    environment = os.environ | {"PYTHONPATH": str(HERE.parent.parent), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, HERE / "ranks.py", folder, device], env=environment, check=True)
    return {n: [json.loads((folder / f"{n}-{rank}.json").read_text()) for rank in range(n)] for n in (2, 3)}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return run_ranks(tmp_path_factory.mktemp("ranks"), "cpu")


@pytest.mark.gpu
def test_ranks_that_share_a_card_get_the_gradient_of_the_joined_batch(tmp_path):
    """In bf16, and for `tuned` from replayed graphs."""
    for ranks in run_ranks(tmp_path, "cuda:0").values():
        for variant in (rank[name] for rank in ranks for name in ("reference", "tuned")):
            assert max(variant["errors"]) < 0.02
            assert variant["exchanges"] == [1, 1, 1] and variant["check"] == [0, None]


@pytest.mark.parametrize("variant", ["reference", "tuned"])
@pytest.mark.parametrize("world", [2, 3])
def test_unequal_ranks_get_the_gradient_of_the_joined_batch_in_one_round(found, world, variant):
    for rank in found[world]:
        assert max(rank[variant]["errors"]) < 1e-5
        assert rank[variant]["exchanges"] == [1, 1, 1]
        assert rank[variant]["check"] == [0, None]
        for ours, single in rank[variant]["losses"]:
            assert ours == pytest.approx(single, rel=1e-6)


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
