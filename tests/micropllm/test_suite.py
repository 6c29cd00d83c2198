import functools

import numpy as np
import pytest
import torch

import stepbench
from stepbench.core import options
from suites import micropllm
from suites._parts.tokens import token_batches


def context(variant, mark=lambda stage: None, **given):
    resolved = options.resolve(micropllm.Options, "smoke", {key: str(value) for key, value in given.items()})
    return stepbench.Context(device=torch.device("cpu"), options=resolved, variant=variant, mark=mark)


def losses(variant, steps=4, **given):
    step = micropllm.train(context(variant, **given))
    return [step.run().item() for _ in range(steps)]


@pytest.mark.parametrize("variant", ["reference", "tuned"])
def test_golden_losses(variant):
    """Threads and instruction sets move a loss by about 1e-6."""
    golden = [10.57493, 10.41979, 10.50481, 10.59351, 10.59286, 10.66022]
    assert losses(variant, len(golden)) == pytest.approx(golden, rel=1e-5)


def test_variants_give_the_same_losses(monkeypatch):
    # Traced as one graph, but not handed to a C++ compiler, which would take most of a minute.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    wanted = losses("reference")
    assert losses("stock") == pytest.approx(wanted, rel=1e-6)
    assert losses("tuned") == pytest.approx(wanted, rel=1e-6)


@pytest.mark.parametrize("variant", ["reference", "tuned"])
def test_step_declares_its_work_and_stages(variant):
    stages = []
    step = micropllm.train(context(variant, stages.append, micro_batch=3))
    step.run()
    assert stages == ["data", "transfer", *["forward", "criterion", "backward"] * 2, "optimiser"]
    assert (step.items, step.precision) == (2 * 3 * 16, "fp32")


@pytest.mark.parametrize("variant", ["reference", "tuned"])
def test_a_short_last_micro_batch_trains_as_the_same_sequences_in_one(variant):
    short = {"micro_batch": 3, "accum": 2, "last_micro_batch": 1}
    assert losses(variant, **short) == pytest.approx(losses("reference", micro_batch=4, accum=1), rel=1e-6)
    assert micropllm.train(context(variant, **short)).items == 4 * 16


def test_the_last_micro_batch_cannot_be_the_longest():
    with pytest.raises(stepbench.BadInput, match="last_micro_batch=4: must be at most micro_batch, 3"):
        micropllm.train(context("reference", micro_batch=3, last_micro_batch=4))


def test_tuned_says_when_it_runs_without_its_kernels():
    assert "need a Hopper GPU" in micropllm.train(context("tuned")).metrics()["runs on"]


def test_stock_is_skipped_without_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no-such-compiler was not found" in micropllm.train.unavailable(context("stock"))
    assert micropllm.train.unavailable(context("tuned")) is None


def test_ids_past_the_vocabulary_name_the_option_that_fixes_it(tmp_path):
    np.save(path := tmp_path / "gpt2.npy", np.arange(50_000, 50_257))
    with pytest.raises(stepbench.BadInput, match=r"gpt2\.npy: .*id 50,256.*-u vocab_size=50304"):
        micropllm.train(context("reference", tokens=path))
    assert micropllm.train(context("reference", tokens=path, vocab_size=50_304)).run().isfinite()


def test_wide_ids_with_no_header_name_the_option_that_reads_them(tmp_path):
    np.arange(900, dtype="<u2").tofile(tmp_path / "plain.bin")
    np.arange(900, dtype="<u4").tofile(tmp_path / "olmo.npy")
    with pytest.raises(stepbench.BadInput, match=r"olmo\.npy: .*-u token_type=uint32"):
        token_batches(context("reference", tokens=tmp_path / "olmo.npy"))
    _, digest = token_batches(context("reference", tokens=tmp_path / "olmo.npy", token_type="uint32"))
    assert digest == token_batches(context("reference", tokens=tmp_path / "plain.bin"))[1]


def test_bad_id_met_in_a_later_step_is_bad_input(tmp_path):
    ids = np.ones(10**6, np.uint16)
    ids[9000:15000] = 40_000
    ids.tofile(path := tmp_path / "t.bin")
    batches, _ = token_batches(context("reference", tokens=path))
    with pytest.raises(stepbench.BadInput, match="vocab_size=40064"):
        for _ in range(10_000):
            next(batches)


def test_width_that_the_heads_do_not_divide():
    with pytest.raises(stepbench.BadInput, match="width=18 must be a multiple of twice n_heads=2"):
        micropllm.train(context("reference", width=18))
