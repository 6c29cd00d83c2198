"""tools/training_curves.py, at a size that a CPU can run."""

import json
import math
from xml.etree import ElementTree

import numpy as np
import pytest

from tools.training_curves import Curves, main, save

FALLING = np.linspace(10, 2, 40)
PLAIN = [list(FALLING), list(1.02 * FALLING)]


@pytest.mark.parametrize(("factor", "agree"), [(1.01, True), (0.97, False), (math.nan, False)])
def test_each_seeds_gap_is_held_to_the_spread_between_seeds(factor, agree):
    curves = Curves("micropllm", PLAIN, [PLAIN[0], [factor * loss for loss in PLAIN[1]]])
    assert (curves.gap, curves.spread) == pytest.approx((abs(factor - 1), 0.02), nan_ok=True)
    assert curves.agree == agree


def test_curves_that_do_not_fall_prove_nothing():
    flat = [[10.0] * 40, [10.2] * 40]
    assert "inconclusive" in str(Curves("leire", flat, flat))
    assert "the same" in str(Curves("leire", PLAIN, PLAIN))


def test_the_plot_keeps_the_models_of_earlier_runs(tmp_path):
    for model, setting in [("detector", "first"), ("leire", "second"), ("detector", "<third>")]:
        save(Curves(model, PLAIN, PLAIN, setting), tmp_path)
    plot = ElementTree.parse(tmp_path / "curves.svg")
    assert len(plot.findall(".//{*}polyline")) == 8
    texts = {text.text for text in plot.findall(".//{*}text")}
    assert {"second", "<third>"} <= texts and "first" not in texts


@pytest.mark.slow
def test_it_records_every_loss_and_draws_four_lines_a_model(real_data, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.compile", lambda stage, **_: stage)
    data = {"tokens": "tokens/train.bin", "images": "coco/images", "annotations": "coco/instances.json"}
    flags = [f"--{name}={real_data / path}" for name, path in data.items()]
    small = ["--size=smoke", "--device=cpu", "--steps=20", "--models", "micropllm", "leire"]
    assert main([str(tmp_path), *flags, *small]) == 3  # they agree, and have learnt next to nothing
    for model in ("micropllm", "leire"):
        saved = json.loads((tmp_path / f"{model}.json").read_text())
        assert np.shape([saved["plain"], saved["fast"]]) == (2, 2, 20)
    assert len(ElementTree.parse(tmp_path / "curves.svg").findall(".//{*}polyline")) == 8
