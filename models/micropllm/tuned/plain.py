"""The tuned step's operations in plain PyTorch: what each kernel computes, and the path for other devices.

Activations are [tokens, channels] in the low precision; the residual stream and its gradient are fp32.

RMSNorm has no pass of its own. A product reads the stream as it is, rounded, and multiplies its result's
rows by the norm's `factor`; the norm's gain is part of the matrix.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adamw import adamw

from models.micropllm.model import NORM_EPS, Config, rope_angles
from models.micropllm.tuned import fp8
from models.micropllm.tuned.weights import Matrix, Span
from models.runtime.training import MAX_GRAD_NORM

IGNORED = -100
"""A target that counts for nothing, as in `cross_entropy`."""

SPREADS_WEIGHT_GRADIENTS = False
"""Whether they start twice in a block, and run beside all that follows. Otherwise a block's start together,
beside its last norm alone."""


def cast_weights(stack: Matrix) -> None:
    weight = stack.weight if stack.order is None else stack.weight.index_select(1, stack.order)
    if stack.gain is None:
        stack.cast.copy_(weight)
    else:
        torch.mul(weight, stack.gain[:, None], out=stack.cast)


def round_stream(stream: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A copy of the stream in the low precision, and RMSNorm's factor for each row."""
    mean_square = torch.linalg.vector_norm(stream, dim=1).square() / stream.shape[1]
    return stream.to(dtype, copy=True), (mean_square + NORM_EPS).rsqrt()


def embed(table: Tensor, ids: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The stream, which kernels may keep in a form of their own, and `round_stream` of it."""
    stream = table.index_select(0, ids)
    return stream, *round_stream(stream, dtype)


def zero_stream(copy: Tensor) -> Tensor:
    """The `d_stream` for `norm_backward`: a gradient of zero, whose copies will be like this one."""
    return torch.zeros_like(copy, dtype=torch.float32)


def add_to_stream(stream: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Add a layer's output to the stream, and return `round_stream` of the sum."""
    add_product(stream, x, weight.T)
    return round_stream(stream, x.dtype)


def normalise(stream: Tensor, x: Tensor, factor: Tensor) -> Tensor:
    """The normalised stream, written over its copy `x`, for a product that cannot apply the factor."""
    return torch.mul(stream, factor[:, None], out=x)


def norm_backward(d_rounded: Tensor, rounded: Tensor, factor: Tensor, d_stream: Tensor) -> Tensor:
    """Add `d_rounded` to `d_stream` with the factor's share, and return the sum in the low precision."""
    d, x = d_rounded.float(), rounded.float()
    share = factor.square() * (d * x).mean(1)
    d_stream.add_(d).addcmul_(x, share[:, None], value=-1)
    return d_stream.to(rounded.dtype, copy=True)


def final_norm_backward(d_normed: Tensor, normed: Tensor, scales: Tensor, d_stream: Tensor) -> Tensor:
    """The same for `normalise`. `scales` are its factors, times whatever `d_normed`'s rows still lack."""
    return norm_backward(d_normed * scales[:, None], normed, torch.ones_like(scales), d_stream)


def add_to_rows(table: Tensor, ids: Tensor, d_stream: Tensor) -> None:
    table.index_add_(0, ids, d_stream)


def product(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def add_product(total: Tensor, a: Tensor, b: Tensor, *, keep: int = 1) -> None:
    """With `keep=0`, `total` is only written."""
    if total.dtype == a.dtype:
        total.addmm_(a, b, beta=keep)
    elif keep:
        total += a @ b
    else:
        total.copy_(a @ b)


def gelu_layer(x: Tensor, factor: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
    """GELU of the layer's output, and its slope with respect to the product."""
    y = x @ weight.T
    scale = y.new_ones(())
    if factor is not None:
        scale = factor[:, None]
        y = y * scale
    slope = torch.ops.aten.gelu_backward(scale.expand_as(y), y)
    return F.gelu(y).to(x.dtype), slope.to(x.dtype)


def gelu_backward(d_out: Tensor, weight: Tensor, slope: Tensor) -> Tensor:
    """Back through a linear layer and the GELU before it."""
    return (d_out @ weight).mul_(slope)


def project_qkv(x: Tensor, factor: Tensor, weight: Tensor, config: Config) -> Tensor:
    """Packed queries, keys and values, with RoPE applied."""
    return _scale_and_rotate(x @ weight.T, factor, config, direction=1)


def attend(qkv: Tensor, config: Config) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Causal attention, and what `attend_backward` needs."""
    with torch.enable_grad():
        qkv = qkv.detach().requires_grad_()
        q, k, v = qkv.view(-1, config.context, 3, config.n_heads, config.head_size).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(len(qkv), -1)
    return mixed.detach(), (qkv, mixed)


def attend_backward(d_mixed: Tensor, saved: tuple[Tensor, Tensor], factor: Tensor, config: Config) -> Tensor:
    """Back through attention, RoPE and the factor, to the product in `project_qkv`."""
    qkv, mixed = saved
    return _scale_and_rotate(torch.autograd.grad(mixed, qkv, d_mixed)[0], factor, config, direction=-1)


def _scale_and_rotate(qkv: Tensor, factor: Tensor, config: Config, direction: int) -> Tensor:
    cos, sin = rope_angles(direction * torch.arange(config.context, device=qkv.device), config.head_size)
    scaled = qkv * factor[:, None]
    heads = scaled.view(-1, config.context, 3 * config.n_heads, config.head_size // 2, 2)
    # Turning a pair of channels is multiplying a complex number, which takes a single pass.
    torch.view_as_complex(heads[:, :, : 2 * config.n_heads]).mul_(torch.complex(cos, sin))
    return scaled.to(qkv.dtype)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Each row's loss. The logits are overwritten with its gradient. Both are zero for an ignored target."""
    counted = (targets != IGNORED)[:, None]
    wanted = targets[:, None] * counted
    gap = logits.amax(1, keepdim=True).float() - logits.gather(1, wanted)
    p = _softmax(logits)
    losses = gap - p.amax(1, keepdim=True).log()  # the target's own probability may have underflowed
    torch.mul(p.scatter_add_(1, wanted, torch.full_like(losses, -1)), counted, out=logits)
    return losses.where(counted, 0)[:, 0]


def cross_entropy_to_fp8(logits: Tensor, targets: Tensor) -> tuple[Tensor, fp8.Fp8]:
    """Each row's loss, and its gradient."""
    d = logits.float()
    losses = cross_entropy(d, targets)
    return losses, _both_ways(d, fp8.GRADIENTS, fp8.gradient_unit(d))


def to_fp8(x: Tensor) -> fp8.Fp8:
    return _both_ways(x.float(), fp8.VALUES, fp8.unit_for(x))


def _both_ways(x: Tensor, dtype: torch.dtype, unit: Tensor) -> fp8.Fp8:
    rows = (x * (1 / unit)).to(dtype)
    return fp8.Fp8(rows, rows.T.contiguous(), unit)


def _softmax(logits: Tensor) -> Tensor:
    """In fp32. On a CPU it may overwrite the logits, as fresh memory costs more there than the arithmetic."""
    if logits.is_cpu and logits.dtype == torch.float32:
        return torch.softmax(logits, 1, out=logits)
    return logits.softmax(1, dtype=torch.float32)


@contextmanager
def weight_gradients(layers: Sequence[tuple[Matrix, Tensor, Tensor]]) -> Iterator[None]:
    """Accumulate the gradients of weights and gains, given each layer's output gradient and input.

    They are complete when the `with` block ends, and may be computed while it runs.
    """
    for matrix, d_out, x in layers:
        if matrix.order is None and matrix.gain is None:
            add_product(matrix.grad, d_out.T, x)
        else:
            add_gradient(matrix, (d_out.T @ x).float(), matrix.grad.new_ones(()))
    yield


def add_gradient(matrix: Matrix, d_cast: Tensor, scale: Tensor) -> None:
    """Accumulate the gradients of a layer's weight and gain, given `scale * d_cast` for its cast.

    `d_cast` may be overwritten.
    """
    if matrix.order is not None:
        d_cast = torch.empty_like(d_cast).index_copy_(0, matrix.order, d_cast)
    if matrix.gain is None or matrix.gain_grad is None:
        matrix.grad.addcmul_(d_cast, scale)
        return
    matrix.grad.addcmul_(d_cast, scale * matrix.gain)
    matrix.gain_grad.addcmul_(d_cast.mul_(matrix.weight).sum(0), scale)


def gradient_norm(grad: Tensor) -> Tensor:
    """One long sum would lose digits on a CPU, and on a GPU its order depends on the card.

    Ranks on unlike cards must clip by the same factor, so only short rows are summed in fp32.
    """
    rows = grad.view(-1, math.gcd(len(grad), 1024))
    return torch.linalg.vector_norm(torch.linalg.vector_norm(rows, dim=1).double()).to(grad.dtype)


def clip_and_update(
    weights: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    steps: Tensor,
    spans: Sequence[Span],
    skip: Tensor | None = None,
) -> None:
    """Clip `grad`, take an AdamW step with the moments `mean` and `square`, count it and clear `grad`.

    If `skip` holds 1, as after an overflow of fp16, `grad` is only cleared.
    """
    excess = ((gradient_norm(grad) + 1e-6) / MAX_GRAD_NORM).clamp(min=1)
    for at, rate, betas, eps, weight_decay in spans:
        adamw(
            [weights[at]], [grad[at]], [mean[at]], [square[at]], [], [steps.clone()],
            fused=True, grad_scale=excess, found_inf=skip, amsgrad=False, maximize=False,
            lr=rate, beta1=betas[0], beta2=betas[1], eps=eps, weight_decay=weight_decay,
        )  # fmt: skip
    steps += 1 if skip is None else skip == 0
    grad.zero_()
