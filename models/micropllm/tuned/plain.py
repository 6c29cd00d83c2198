"""The tuned step's operations in plain PyTorch: what each kernel computes, and the path for other devices.

Activations are [tokens, channels] in the low precision; the residual stream and its gradient are fp32.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adamw import adamw

from models.micropllm.model import NORM_EPS, Config, rope_angles
from models.micropllm.training import BETAS, EPS, LEARNING_RATE, MAX_GRAD_NORM, WEIGHT_DECAY
from models.micropllm.tuned.weights import Matrix


def cast_weights(stack: Matrix) -> None:
    weight = stack.weight if stack.gain is None else stack.weight * stack.gain[:, None]
    stack.cast.copy_(weight if stack.order is None else weight[:, stack.order])


def normalise(stream: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """RMSNorm with no gain, and the factor that it applied to each row."""
    factor = (stream.square().mean(1) + NORM_EPS).rsqrt()
    return (stream * factor[:, None]).to(dtype), factor


def normalise_backward(d_normed: Tensor, normed: Tensor, factor: Tensor, d_stream: Tensor) -> Tensor:
    """Add the norm's share to `d_stream`, and return the sum in the low precision."""
    d, x = d_normed.float(), normed.float()
    d_stream += factor[:, None] * (d - x * (d * x).mean(1, keepdim=True))
    return d_stream.to(normed.dtype, copy=True)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    total += a @ b


def gelu_layer(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """GELU of the layer's output, and GELU's slope there."""
    y = x @ weight.T
    return F.gelu(y), torch.ops.aten.gelu_backward(torch.ones_like(y), y)


def gelu_backward(d_out: Tensor, weight: Tensor, slope: Tensor) -> Tensor:
    """Back through a linear layer and the GELU before it."""
    return (d_out @ weight) * slope


def project_qkv(x: Tensor, weight: Tensor, config: Config, time: int) -> Tensor:
    """Packed queries, keys and values, with RoPE applied."""
    return _rotate(x @ weight.T, config, time, direction=1)


def attend(qkv: Tensor, config: Config, time: int) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Causal attention, and what `attend_backward` needs."""
    with torch.enable_grad():
        qkv = qkv.detach().requires_grad_()
        q, k, v = qkv.view(-1, time, 3, config.n_heads, config.head_size).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(len(qkv), -1)
    return mixed.detach(), (qkv, mixed)


def attend_backward(d_mixed: Tensor, saved: tuple[Tensor, Tensor], config: Config, time: int) -> Tensor:
    """Back through attention and RoPE."""
    qkv, mixed = saved
    return _rotate(torch.autograd.grad(mixed, qkv, d_mixed)[0], config, time, direction=-1)


def _rotate(qkv: Tensor, config: Config, time: int, direction: int) -> Tensor:
    cos, sin = rope_angles(direction * torch.arange(time, device=qkv.device), config.head_size)
    qkv = qkv.contiguous()
    pairs = qkv.view(-1, time, 3 * config.n_heads, config.head_size // 2, 2)[:, :, : 2 * config.n_heads]
    a, b = pairs.unbind(-1)
    pairs.copy_(torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1))
    return qkv


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Each row's loss. The logits are overwritten with its gradient."""
    log_p = logits.log_softmax(1, dtype=torch.float32)
    losses = -log_p.gather(1, targets[:, None])
    logits.copy_(log_p.exp_().scatter_add_(1, targets[:, None], torch.full_like(losses, -1)))
    return losses[:, 0]


def weight_gradient(matrix: Matrix, d_out: Tensor, x: Tensor) -> None:
    """Accumulate the gradients of a layer's weight and gain."""
    _accumulate(matrix, (d_out.T @ x).float())


def add_gradient(matrix: Matrix, d_cast: Tensor, scale: Tensor) -> None:
    """Accumulate the gradients of a layer's weight and gain, given `scale * d_cast` for its cast."""
    _accumulate(matrix, d_cast * scale)


def _accumulate(matrix: Matrix, d_cast: Tensor) -> None:
    if matrix.order is not None:
        d_cast = torch.empty_like(d_cast).index_copy_(0, matrix.order, d_cast)
    if matrix.gain is not None and matrix.gain_grad is not None:
        matrix.gain_grad.add_((d_cast * matrix.weight).sum(0))
        d_cast *= matrix.gain
    matrix.grad.add_(d_cast)


def clip_and_update(weights: Tensor, grad: Tensor, mean: Tensor, square: Tensor, steps: Tensor) -> None:
    """Clip `grad`, take an AdamW step with the moments `mean` and `square`, count it and clear `grad`."""
    grad *= (MAX_GRAD_NORM / (grad.square().sum().sqrt() + 1e-6)).clamp(max=1)
    adamw(
        [weights], [grad], [mean], [square], [], [steps],
        fused=True, amsgrad=False, maximize=False,
        lr=LEARNING_RATE, beta1=BETAS[0], beta2=BETAS[1], eps=EPS, weight_decay=WEIGHT_DECAY,
    )  # fmt: skip
    grad.zero_()
