"""MicroPLLM's options, and the trainer and batches that they describe."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import stepbench
from stepbench import option
from suites import _micropllm_switches

if TYPE_CHECKING:
    import torch

    from models.micropllm.model import Config
    from models.micropllm.training import Trainer

_LARGEST_VOCABULARY = 1 << 21


@dataclass(frozen=True)
class Options(_micropllm_switches.SwitchOptions):
    tokens: Path | None = option(None, "a token file or a folder of shards; generated tokens if none")
    vocab_size: int = option(32_000, "ids must be below this", minimum=2, maximum=_LARGEST_VOCABULARY)
    width: int = option(768, "of the residual stream", small=128, smoke=16, minimum=2)
    n_layers: int = option(16, "blocks", small=2, minimum=1)
    n_heads: int = option(8, "attention heads", small=4, smoke=2, minimum=1)
    mlp_width: int = option(512, "of the MLP's hidden layers", small=128, smoke=16, minimum=1)
    context: int = option(2048, "tokens a sequence", small=128, smoke=16, minimum=1)
    micro_batch: int = option(8, "sequences a micro-batch", small=2, smoke=1, minimum=1)
    accum: int = option(2, "micro-batches a step", minimum=1)
    precision: Literal["auto", "bf16", "fp32"] = option("auto", "auto is bf16 on a GPU and fp32 on a CPU")

    @property
    def tokens_per_step(self) -> int:
        return self.accum * self.micro_batch * self.context


def config(options: Options) -> Config:
    from models.micropllm.model import Config

    with stepbench.reading_input():
        return Config(**{field.name: getattr(options, field.name) for field in fields(Config)})


def precision(ctx: stepbench.Context[Options]) -> str:
    if ctx.options.precision != "auto":
        return ctx.options.precision
    # Most CPUs emulate bf16, and a benchmark of the emulation says nothing about the step.
    return "bf16" if ctx.device.type == "cuda" else "fp32"


def trainer(ctx: stepbench.Context[Options], *, graphs: bool = True) -> Trainer:
    """The variant's trainer. All variants draw the same weights from the same seed."""
    import torch

    from models.micropllm.training import Reference, Stock

    dtype = torch.bfloat16 if precision(ctx) == "bf16" else torch.float32
    arguments = config(ctx.options), ctx.device, dtype, ctx.mark
    torch.manual_seed(ctx.seed)
    if ctx.variant == "reference" and _micropllm_switches.changed(ctx.options):
        return _micropllm_switches.trainer(ctx, config(ctx.options), dtype)
    if ctx.variant == "reference":
        return Reference(*arguments)
    if ctx.variant == "stock":
        return Stock(*arguments, graphs=graphs)
    from models.micropllm.tuned import Tuned

    return Tuned(*arguments, graphs=graphs)


def data(
    ctx: stepbench.Context[Options], first: int = 0, total: int | None = None
) -> tuple[Iterator[torch.Tensor], str]:
    """The batches, and a digest of the tokens. `first` and `total` are as in `tokens.batches`."""
    from models import tokens

    o = ctx.options
    with _reading_tokens():
        if o.tokens is None:
            corpus = tokens.generate(o.vocab_size, o.context, ctx.seed)
        else:
            corpus = tokens.open_corpus(o.tokens, o.vocab_size)
        batches = tokens.batches(
            corpus, o.accum, o.micro_batch, o.context, seed=ctx.seed, first=first, total=total
        )

    def checked() -> Iterator[torch.Tensor]:
        # Opening only samples a large corpus, so a bad id can still turn up in a batch.
        with _reading_tokens():
            yield from batches

    return checked(), corpus.digest()


@contextmanager
def _reading_tokens() -> Iterator[None]:
    from models.tokens import VocabularyError

    with stepbench.reading_input():
        try:
            yield
        except VocabularyError as error:
            if error.token >= _LARGEST_VOCABULARY:
                raise ValueError(f"{error}, and too large to be a token at all") from error
            # Matrix products are fastest on a multiple of 128.
            size = (error.token // 128 + 1) * 128
            raise ValueError(f"{error}. If these are tokens, pass -u vocab_size={size} or more") from error
