"""One micro-batch's forward and backward pass, written out by hand."""

from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from models.micropllm.model import Config
from models.micropllm.tuned.head import head_for
from models.micropllm.tuned.plain import IGNORED
from models.micropllm.tuned.weights import BlockMatrices, Matrix, Weights
from models.runtime.training import Mark

# Tokens whose logits exist at once: 250 MiB at the real vocabulary, and enough to fill the GPU.
HEAD_CHUNK = 4096
_BLOCKS_A_BUCKET = 4

Ready = Callable[[Tensor], None]
"""Given each stretch of the flat gradient as it is complete, but for the embedding's, which is last."""


class _Saved(NamedTuple):
    """What a block's backward pass needs."""

    attention_input: Tensor
    attention_factor: Tensor
    attention: object
    mixed: Tensor
    mlp_inputs: list[Tensor]
    mlp_factor: Tensor
    slopes: list[Tensor]


def _count_targets(targets: Tensor, vocab_size: int) -> Tensor:
    """How many are not ignored. A GPU checks them itself, as in `cross_entropy`, so nothing waits."""
    known = targets.clamp(0, vocab_size - 1) == targets
    problem = f"a target is neither {IGNORED} nor an id from 0 to {vocab_size - 1}"
    torch._assert_async((known | (targets == IGNORED)).all(), problem)
    return known.sum()


class Pass:
    """Call `forward`, then `backward` once. `ops` is the module `plain`, `portable` or `kernels`.

    With a `depth`, only that many blocks are run.
    """

    def __init__(
        self,
        config: Config,
        weights: Weights,
        ops: ModuleType,
        depth: int | None = None,
        *,
        fp8: bool = False,
    ) -> None:
        self.config, self.weights, self.ops = config, weights, ops
        self.blocks = weights.blocks[:depth]
        self._fp8 = fp8
        self.saved: list[_Saved] = []
        self._weight_gradients = ExitStack()
        """Those under way. Closing it waits for them."""

    def forward(self, inputs: Tensor, targets: Tensor, mark: Mark) -> Tensor:
        self.inputs = inputs.flatten()
        self.counted = _count_targets(targets, self.config.vocab_size)
        stream, x, factor = self.ops.embed(self.weights.embedding, self.inputs, self.weights.head.cast.dtype)
        for block in self.blocks:
            x, factor = self._block(block, stream, x, factor)
        self.normed, self.scales = self.ops.normalise(stream, x, factor), factor
        del stream  # memory peaks in the head
        mark("criterion")
        return self._head(targets.flatten())

    def _block(
        self, block: BlockMatrices, stream: object, x: Tensor, factor: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Updates the stream in place. `x` and `factor`, and the results, are `round_stream` of it."""
        ops = self.ops
        mixed, attention = ops.attend(ops.project_qkv(x, factor, block.qkv.cast, self.config), self.config)
        hidden, mlp_factor = ops.add_to_stream(stream, mixed, block.out.cast)
        saved = _Saved(x, factor, attention, mixed, [hidden], mlp_factor, [])
        for layer, scale in zip(block.mlp[:-1], (mlp_factor, None, None), strict=True):
            hidden, slope = ops.gelu_layer(hidden, scale, layer.cast)
            saved.mlp_inputs.append(hidden)
            saved.slopes.append(slope)
        self.saved.append(saved)
        return ops.add_to_stream(stream, hidden, block.mlp[-1].cast)

    def _head(self, targets: Tensor) -> Tensor:
        """The mean loss. The summed loss's gradients are taken here too, while each chunk's logits exist."""
        self.d_normed = torch.empty_like(self.normed)
        head = head_for(self.weights.head.cast, self.ops, in_fp8=self._fp8)
        chunks = (t.split(HEAD_CHUNK) for t in (self.normed, targets, self.d_normed, self.scales))
        losses = list(map(head.losses, *chunks))
        self.d_head = head.d_weight
        return torch.cat(losses).sum() / self.counted

    def backward(self, d_loss: Tensor, ready: Ready | None = None) -> None:
        """Adds to the weights' gradients, and frees each block's activations as it goes."""
        # With no target the gradient is zero, though the loss is NaN.
        scale = d_loss / self.counted.clamp(min=1)
        self.ops.add_gradient(self.weights.head, self.d_head, scale)
        del self.d_head
        bounds = self.weights.block_bounds
        if ready:
            ready(self.weights.flat_grad[bounds[-1] :])
        d_stream = self.ops.zero_stream(self.normed)
        d = self.ops.final_norm_backward(self.d_normed, self.normed, self.scales * scale, d_stream)
        del self.d_normed, self.normed
        with self._weight_gradients:
            for number, block in reversed(list(enumerate(self.blocks))):
                d = self._block_backward(block, self.saved.pop(), d, d_stream)
                if ready and number % _BLOCKS_A_BUCKET == 0:
                    self._weight_gradients.close()
                    end = min(number + _BLOCKS_A_BUCKET, self.config.n_layers)
                    ready(self.weights.flat_grad[bounds[number] : bounds[end]])
            self.ops.add_to_rows(self.weights.embedding_grad, self.inputs, d_stream)

    def _start_weight_gradients(self, layers: list[tuple[Matrix, Tensor, Tensor]]) -> None:
        """Once those before are complete, as their inputs are kept until then."""
        self._weight_gradients.close()
        self._weight_gradients.enter_context(self.ops.weight_gradients(layers))

    def _block_backward(self, block: BlockMatrices, saved: _Saved, d: Tensor, d_stream: object) -> Tensor:
        """Updates `d_stream` in place. `d`, and the result, are its copy in the low precision."""
        ops, layers = self.ops, []
        for layer in reversed(block.mlp[1:]):
            layers.append((layer, d, saved.mlp_inputs.pop()))
            d = ops.gelu_backward(d, layer.cast, saved.slopes.pop())
        x = saved.mlp_inputs.pop()
        layers.append((block.mlp[0], d, x))
        d = ops.product(d, block.mlp[0].cast)
        if ops.SPREADS_WEIGHT_GRADIENTS:
            self._start_weight_gradients(layers)
            layers = []
        d = ops.norm_backward(d, x, saved.mlp_factor, d_stream)

        x, factor = saved.attention_input, saved.attention_factor
        layers.append((block.out, d, saved.mixed))
        d = ops.attend_backward(ops.product(d, block.out.cast), saved.attention, factor, self.config)
        layers.append((block.qkv, d, x))
        d = ops.product(d, block.qkv.cast)
        self._start_weight_gradients(layers)
        d = ops.norm_backward(d, x, factor, d_stream)
        if not ops.SPREADS_WEIGHT_GRADIENTS:
            self._weight_gradients.close()
        return d
