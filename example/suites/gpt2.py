import itertools
from dataclasses import dataclass
from typing import Literal

import torch

import stepbench
from stepbench import Switch, option


@dataclass(frozen=True)
class Options:
    batch: int = option(8, "sequences a step", small=2, smoke=1, minimum=1)
    context: int = option(1024, "tokens a sequence", small=64, smoke=16, minimum=2, maximum=1024)
    layers: int = option(12, "blocks", small=2, smoke=1, minimum=1)
    heads: int = option(12, "of 64 channels each", small=2, smoke=1, minimum=1)
    attention: Literal["eager", "sdpa"] = option("sdpa", "transformers' implementation", workload=False)


@stepbench.benchmark(
    unit="tok",
    options=Options,
    unavailable=lambda ctx: stepbench.missing("transformers"),
    switches=[Switch("sdpa", {"attention": "sdpa"}, off={"attention": "eager"})],
)
def train(ctx: stepbench.Context[Options]) -> stepbench.Step:
    """One training step of transformers' GPT-2, from random weights."""
    from transformers import AutoModelForCausalLM, GPT2Config

    o = ctx.options
    # Without dropout: each attention kernel draws its own mask, which would read as a changed result.
    config = GPT2Config(n_layer=o.layers, n_head=o.heads, n_embd=64 * o.heads, attn_pdrop=0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=o.attention).to(ctx.device).train()
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4)
    batches = itertools.cycle(torch.randint(config.vocab_size, (8, o.batch, o.context), device=ctx.device))

    def step() -> torch.Tensor:
        tokens = next(batches)
        ctx.mark("forward")
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        ctx.mark("backward")
        loss.backward()
        ctx.mark("optimiser")
        optimiser.step()
        optimiser.zero_grad()
        return loss

    return stepbench.Step(run=step, items=o.batch * o.context)
