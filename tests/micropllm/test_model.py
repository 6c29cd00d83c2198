import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from models.micropllm.model import Config, MicroPLLM, rope_angles, rotate
from models.micropllm.training import Reference

TINY = Config(vocab_size=101, width=32, n_layers=2, n_heads=2, context=12, mlp_width=20)


def test_sizes_and_names_of_the_original():
    with torch.device("meta"):
        model = MicroPLLM(Config())
    assert sum(p.numel() for p in model.parameters()) == 107_897_600
    assert model.tok_emb.weight.shape == model.lm_head.weight.shape == (32_000, 768)
    assert model.blocks[15].attn.wq.weight.shape == (768, 768)
    assert model.ln_f.weight.shape == (768,)
    assert [layer.out_features for layer in model.blocks[0].mlp.layers] == [512, 512, 512, 768]


def test_declared_flops_are_those_counted():
    config = Config(n_layers=2)
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        ids = torch.zeros(1, config.context, dtype=torch.int64)
        MicroPLLM(config)(ids, ids).backward()
    counts = counter.get_flop_counts()["Global"]
    # The counter takes attention to be two batched products over all positions, of which half are masked.
    assert (
        config.flops_per_token * config.context == counts[torch.ops.aten.mm] + counts[torch.ops.aten.bmm] // 2
    )
    assert round(Config().flops_per_token / 1e6) == 651


def test_no_position_sees_its_future():
    torch.manual_seed(0)
    model, ids = MicroPLLM(TINY), torch.arange(12)[None]
    changed = ids.clone()
    changed[0, 7] = 99
    moved = (model(ids) - model(changed)).abs().amax(-1)[0]
    assert (moved > 1e-6).tolist() == [False] * 7 + [True] * 5


def test_rope_scores_depend_on_distance_alone():
    torch.manual_seed(0)
    query_and_key = torch.randn(1, 2, 1, 16)

    def score(*positions):
        return rotate(query_and_key, *rope_angles(torch.tensor(positions), 16)).prod(1).sum().item()

    assert score(5, 2) == pytest.approx(score(105, 102), abs=1e-4)
    assert score(5, 2) != pytest.approx(score(5, 3), abs=1e-2)


def test_reference_step_is_the_textbook_step_on_the_whole_batch():
    torch.manual_seed(0)
    trainer, model = Reference(TINY, torch.device("cpu"), torch.float32), MicroPLLM(TINY)
    model.load_state_dict(trainer.model.state_dict())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for batch in torch.randint(101, (4, 2, 3, 13)):
        whole = batch.flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(model(whole[:, :-1]).transpose(1, 2), whole[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        assert trainer.step(batch).item() == pytest.approx(loss.item(), rel=1e-6)
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())
