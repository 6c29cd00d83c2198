"""The model's parameters in one flat buffer, and the matrices that its products use."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from models.micropllm.model import MicroPLLM


@dataclass(frozen=True)
class Matrix:
    """A linear layer [outputs, inputs]. Products use `cast`, which is `(weight * gain)[order]`.

    Folding the preceding RMSNorm's gain into the matrix leaves one tensor, the layer's input, that serves
    both the norm's backward pass and the weight gradient. The fp32 residual stream need not be kept.
    """

    weight: Tensor
    grad: Tensor
    cast: Tensor
    gain: Tensor | None = None
    gain_grad: Tensor | None = None
    order: Tensor | None = None

    def __getitem__(self, layer: int) -> "Matrix":
        """One of a stack of matrices [layers, outputs, inputs]."""
        gain, gain_grad = (None if t is None else t[layer] for t in (self.gain, self.gain_grad))
        return Matrix(self.weight[layer], self.grad[layer], self.cast[layer], gain, gain_grad, self.order)


class BlockMatrices(NamedTuple):
    qkv: Matrix
    out: Matrix
    mlp: tuple[Matrix, ...]


class Weights:
    """Moves a model's parameters into `flat` and their gradients into `flat_grad`, leaving views behind."""

    def __init__(self, model: MicroPLLM, dtype: torch.dtype) -> None:
        self.flat = nn.utils.parameters_to_vector(model.parameters()).detach()
        self.flat_grad = torch.zeros_like(self.flat)
        self._offsets: dict[str, int] = {}
        self._move_in(model)

        config, self._dtype = model.config, dtype
        width, hidden, layers = config.width, config.mlp_width, config.n_layers
        self._block_size = sum(p.numel() for p in model.blocks[0].parameters())
        # wq, wk and wv are neighbours in the buffer, so they are one matrix.
        order = _pairs_side_by_side(config.n_heads, config.head_size).to(self.flat.device)
        qkv = self._stack("blocks.0.attn.wq", (layers, 3 * width, width), "blocks.0.ln_1", order)
        out = self._stack("blocks.0.attn.wo", (layers, width, width))
        mlp = [
            self._stack("blocks.0.mlp.layers.0", (layers, hidden, width), "blocks.0.ln_2"),
            self._stack("blocks.0.mlp.layers.1", (layers, hidden, hidden)),
            self._stack("blocks.0.mlp.layers.2", (layers, hidden, hidden)),
            self._stack("blocks.0.mlp.layers.3", (layers, width, hidden)),
        ]
        head = self._stack("lm_head", (1, config.vocab_size, width), "ln_f")
        self.stacks = [qkv, out, *mlp, head]
        self.blocks = [BlockMatrices(qkv[i], out[i], tuple(m[i] for m in mlp)) for i in range(layers)]
        self.head = head[0]
        self.embedding, self.embedding_grad = (
            view[0] for view in self._views("tok_emb", (1, config.vocab_size, width))
        )

    def _move_in(self, model: MicroPLLM) -> None:
        offset = 0
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding | nn.RMSNorm):
                place, shape = slice(offset, offset + module.weight.numel()), module.weight.shape
                module.weight = nn.Parameter(self.flat[place].view(shape))
                module.weight.grad = self.flat_grad[place].view(shape)
                self._offsets[name], offset = offset, place.stop

    def _views(self, name: str, shape: tuple[int, ...]) -> list[Tensor]:
        """Of the weight and gradient of the module `name` and of its like in the following blocks."""
        strides = (self._block_size, shape[-1], 1) if len(shape) == 3 else (self._block_size, 1)
        return [t.as_strided(shape, strides, self._offsets[name]) for t in (self.flat, self.flat_grad)]

    def _stack(
        self, name: str, shape: tuple[int, int, int], norm: str | None = None, order: Tensor | None = None
    ) -> Matrix:
        weight, grad = self._views(name, shape)
        gain, gain_grad = (None, None) if norm is None else self._views(norm, (shape[0], shape[2]))
        return Matrix(weight, grad, self.flat.new_empty(shape, dtype=self._dtype), gain, gain_grad, order)


def _pairs_side_by_side(n_heads: int, head_size: int) -> Tensor:
    """An order of packed QKV's rows in which the two channels that RoPE mixes are neighbours.

    One thread of a product then holds both. Scores do not change, as queries and keys are reordered alike.
    """
    rows = torch.arange(3 * n_heads * head_size).view(3, n_heads, 2, head_size // 2)
    return torch.cat([rows[:2].transpose(-1, -2).flatten(), rows[2].flatten()])
