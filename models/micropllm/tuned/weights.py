"""The model's parameters in one flat buffer, and the matrices that its products use."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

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


class Span(NamedTuple):
    """A stretch of the flat buffer, and AdamW's settings for it. `rate` is on the device."""

    place: slice
    rate: Tensor
    betas: tuple[float, float]
    eps: float
    weight_decay: float


class Weights:
    """Moves a model's parameters into `flat` and their gradients into `flat_grad`, leaving views behind."""

    def __init__(self, model: MicroPLLM, dtype: torch.dtype) -> None:
        self._config, self._dtype = model.config, dtype
        self._block_size = sum(p.numel() for p in model.blocks[0].parameters())
        self.places: dict[Tensor, slice] = {}
        self._offsets: dict[str, int] = {}
        offset = 0
        for name, parameter in model.named_parameters():
            self._offsets[name.removesuffix(".weight")] = offset
            self.places[parameter] = slice(offset, offset + parameter.numel())
            offset += parameter.numel()
        first = model.tok_emb.weight.numel()
        self.block_bounds = [first + block * self._block_size for block in range(len(model.blocks) + 1)]
        self.flat_grad = model.tok_emb.weight.new_zeros(offset)
        self._lay_out()
        self.gather_gradients()

    def gather_parameters(self) -> None:
        """Bring back any parameter that `p.data = x` has taken out of `flat`."""
        if all(_lies_in(self.flat, place, parameter) for parameter, place in self.places.items()):
            return
        for parameter, place in self.places.items():
            home = self.flat_grad[place]
            if (parameter.device, parameter.dtype, parameter.numel()) != (home.device, home.dtype, len(home)):
                raise RuntimeError("the tuned model's parameters must keep their device, dtype and size")
        # A new buffer, as the caller may have kept the old `p.data` to put it back later.
        self._lay_out()

    @torch.no_grad()
    def gather_gradients(self) -> None:
        """Make each `grad` a view of `flat_grad` again, as after `zero_grad` has set it to None."""
        for parameter, place in self.places.items():
            grad = parameter.grad
            if not parameter.requires_grad:
                parameter.grad = None  # or an optimiser would apply it
            elif grad is None:
                parameter.grad = self.flat_grad[place].view_as(parameter).zero_()
            elif not _lies_in(self.flat_grad, place, grad):
                parameter.grad = self.flat_grad[place].view_as(parameter).copy_(grad)

    def _lay_out(self) -> None:
        self.flat = torch.cat([parameter.detach().flatten() for parameter in self.places])
        for parameter, place in self.places.items():
            parameter.data = self.flat[place].view_as(parameter)

        config = self._config
        width, hidden, layers = config.width, config.mlp_width, config.n_layers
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


def _lies_in(flat: Tensor, place: slice, tensor: Tensor) -> bool:
    return tensor.data_ptr() == flat.data_ptr() + place.start * flat.itemsize and tensor.is_contiguous()


def _pairs_side_by_side(n_heads: int, head_size: int) -> Tensor:
    """An order of packed QKV's rows in which the two channels that RoPE mixes are neighbours.

    One thread of a product then holds both. Scores do not change, as queries and keys are reordered alike.
    """
    rows = torch.arange(3 * n_heads * head_size).view(3, n_heads, 2, head_size // 2)
    return torch.cat([rows[:2].transpose(-1, -2).flatten(), rows[2].flatten()])
