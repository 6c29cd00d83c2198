"""A mixture of recursions from MicroPLLM's blocks. Leire's own architecture is not published."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from models.leire.loss import head_loss
from models.micropllm.model import Block, Config, MicroPLLM, cross_entropy, rotate

PASSES = 3
GATE = 0.1
ROUTER_LOSS_WEIGHT = 0.001

# `n_layers` counts the blocks that have weights: the first, the shared stack and the last.
PRESETS = {
    "proxy": Config(32_768, width=512, n_layers=8, n_heads=8, context=1024, mlp_width=1024),
    "344m": Config(32_768, width=1536, n_layers=8, n_heads=24, context=1024, mlp_width=3008),
    "small": Config(32_768, width=32, n_layers=4, n_heads=2, context=24, mlp_width=64),
    "smoke": Config(32_768, width=8, n_layers=3, n_heads=2, context=12, mlp_width=16),
}


def capacities(time: int) -> list[int]:
    """How many of a sequence's tokens each pass keeps: all, two thirds, one third."""
    return [math.ceil(time * (PASSES - done) / PASSES) for done in range(PASSES)]


def unrolled(config: Config) -> Config:
    return replace(config, n_layers=2 + PASSES * (config.n_layers - 2))


def flops_per_token(config: Config) -> float:
    """Forward and backward for the chosen tokens alone, so that masked work counts as waste."""
    head = replace(config, n_layers=0).flops_per_token
    total = config.context * replace(config, n_layers=2).flops_per_token
    for kept in capacities(config.context):
        total += kept * (replace(config, n_layers=config.n_layers - 2, context=kept).flops_per_token - head)
    return total / config.context


class Transformer(MicroPLLM):
    """An ordinary transformer whose embedding is also its head."""

    def __init__(self, config: Config, *, checkpointed: bool = False) -> None:
        super().__init__(config, checkpointed=checkpointed)
        self.tok_emb.weight = self.lm_head.weight


class Recursive(Transformer):
    """Unique first and last blocks, and between them one stack applied to ever fewer tokens."""

    def __init__(self, config: Config, *, checkpointed: bool = False) -> None:
        super().__init__(config, checkpointed=checkpointed)
        self.routers = nn.ModuleList(nn.Linear(config.width, 1, bias=False) for _ in range(PASSES))

    def forward(self, inputs: Tensor, targets: Tensor | None = None) -> Tensor:
        """Logits for token ids [batch, time], or with `targets` their loss, the routers' included."""
        x, router_loss = self.recur(self.begin(inputs))
        if targets is None:
            return self.lm_head(self._last_hidden(x))
        return self.end(x, targets) + router_loss

    def begin(self, inputs: Tensor) -> Tensor:
        time = inputs.shape[1]
        return self.run([self.blocks[0]], self.tok_emb(inputs), self.cos[:time], self.sin[:time])

    def recur(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The stream after all passes through the shared stack, and the routers' weighted loss."""
        batch, time = x.shape[:2]
        _, *shared, _ = self.blocks
        rope = self.cos[:time], self.sin[:time]
        survivors = torch.arange(time, device=x.device).expand(batch, time)
        router_losses = []
        for router, kept in zip(self.routers, capacities(time), strict=True):
            # Half precision would tie many scores.
            with torch.autocast(x.device.type, enabled=False):
                scores = router(x).squeeze(-1)  # [batch, time]
            survivors, router_loss = route(scores, survivors, kept)
            router_losses.append(router_loss)
            gates = GATE * scores.sigmoid()[..., None]
            if kept == time:
                x = x + gates * self.run(shared, x, *rope)
            else:
                x = self.recurse(shared, x, gates, survivors)
        return x, ROUTER_LOSS_WEIGHT * torch.stack(router_losses).mean()

    def end(self, x: Tensor, targets: Tensor) -> Tensor:
        return self.token_loss(self._last_hidden(x), targets)

    def _last_hidden(self, x: Tensor) -> Tensor:
        time = x.shape[1]
        return self.ln_f(self.run([self.blocks[-1]], x, self.cos[:time], self.sin[:time]))

    def token_loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(self.lm_head(x), targets)

    def run(
        self, blocks: Iterable[nn.Module], x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        for block in blocks:
            call, arguments = (
                (block, (x, cos, sin)) if mask is None else (_masked, (block, x, cos, sin, mask))
            )
            x = checkpoint(call, *arguments, use_reentrant=False) if self.checkpointed else call(*arguments)
        return x

    def recurse(self, stack: list[nn.Module], x: Tensor, gates: Tensor, chosen: Tensor) -> Tensor:
        """Add the stack's gated output to the tokens at `chosen` [batch, kept], which see only each other."""
        raise NotImplementedError


def route(scores: Tensor, survivors: Tensor, kept: int) -> tuple[Tensor, Tensor]:
    """The positions of the `kept` best survivors in order, and the loss that teaches a router its choice."""
    candidates = scores.gather(1, survivors)
    best = candidates.argsort(dim=1, descending=True, stable=True)[:, :kept]
    choice = torch.zeros_like(candidates).scatter(1, best, 1.0)
    return survivors.gather(1, best).sort().values, F.binary_cross_entropy_with_logits(candidates, choice)


class Gather(Recursive):
    """Computes the chosen tokens alone. They stay in order, so causal attention needs no mask."""

    def recurse(self, stack: list[nn.Module], x: Tensor, gates: Tensor, chosen: Tensor) -> Tensor:
        rows = chosen[..., None].expand(-1, -1, x.shape[-1])
        output = self.run(stack, x.gather(1, rows), self.cos[chosen], self.sin[chosen])
        return x.scatter_add(1, rows, gates.gather(1, chosen[..., None]) * output)


class ChunkedGather(Gather):
    """`Gather` with a loss that keeps no logits. It is meant for `torch.compile`, which fuses it."""

    def token_loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return head_loss(x, self.lm_head.weight, targets)


class Dense(Recursive):
    """Computes every token, and masks those that were not chosen, as keys and in the output."""

    def recurse(self, stack: list[nn.Module], x: Tensor, gates: Tensor, chosen: Tensor) -> Tensor:
        (batch, time), device = x.shape[:2], x.device
        active = torch.zeros(batch, time, dtype=torch.bool, device=device).scatter(1, chosen, True)
        # A token always sees itself, or one with no chosen token before it would have no key at all.
        visible = (active[:, None, None, :] | torch.eye(time, dtype=torch.bool, device=device)).tril()
        # Attention would convert a boolean mask again in every block, and keep each copy.
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else x.dtype
        mask = torch.full_like(visible, -math.inf, dtype=dtype).masked_fill_(visible, 0)
        return x + gates * active[..., None] * self.run(stack, x, self.cos[:time], self.sin[:time], mask)


def _masked(block: Block, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
    """`block`, with `mask` [batch, 1, time, time] added to its attention scores."""
    attn, normed = block.attn, block.ln_1(x)
    q, k, v = (w(normed).unflatten(-1, (attn.n_heads, -1)) for w in (attn.wq, attn.wk, attn.wv))
    q, k, v = (t.transpose(1, 2) for t in (rotate(q, cos, sin), rotate(k, cos, sin), v))
    x = x + attn.wo(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))
    return x + block.mlp(block.ln_2(x))
