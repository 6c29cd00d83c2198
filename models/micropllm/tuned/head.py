"""The head and the loss on a chunk of tokens, with both gradients taken while the chunk's logits exist."""

from types import ModuleType

import torch
from torch import Tensor

from models.micropllm.tuned import fp8


class Head:
    """`d_weight` collects the gradient of the summed loss."""

    def __init__(self, weight: Tensor, ops: ModuleType) -> None:
        self._weight = weight
        self._ops = ops
        self.d_weight = torch.empty_like(weight, dtype=torch.float32)
        self._keep = 0

    def _logits(self, x: Tensor) -> Tensor:
        return x @ self._weight.T

    def _write_d_x(self, d_logits: Tensor, d_x: Tensor) -> None:
        torch.mm(d_logits, self._weight, out=d_x)

    def _add_to_d_weight(self, a: Tensor, b: Tensor) -> None:
        self._ops.add_product(self.d_weight, a, b, keep=self._keep)
        self._keep = 1

    def losses(self, x: Tensor, targets: Tensor, d_x: Tensor, scales: Tensor) -> Tensor:
        """Each token's loss. Its gradient is written to `d_x`, but for any factor that goes into `scales`."""
        logits = self._logits(x)
        losses = self._ops.cross_entropy(logits, targets)
        self._write_d_x(logits, d_x)
        self._add_to_d_weight(logits.T, x)
        return losses


class OneDnnHead(Head):
    """For fp32 on a CPU. PyTorch's own products are MKL's, which took twice as long on an AMD EPYC."""

    def _logits(self, x: Tensor) -> Tensor:
        return _one_dnn_linear(x, self._weight)

    def _write_d_x(self, d_logits: Tensor, d_x: Tensor) -> None:
        d_x.copy_(_one_dnn_linear(d_logits, self._weight.T))


def _one_dnn_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


class FusedHead(Head):
    """For the Hopper kernels, which make no pass over the logits between the products."""

    def losses(self, x: Tensor, targets: Tensor, d_x: Tensor, scales: Tensor) -> Tensor:
        softmax = self._ops.softmax_of_product(x, self._weight, targets)
        self._write_d_x(softmax.unscaled, d_x)
        scales *= softmax.scales
        self._add_to_d_weight(softmax.unscaled.T, softmax.scaled_x)
        return softmax.losses


class Fp8Head(Head):
    """Every scale comes from the tensor in hand, so there is no history to save or to keep equal on ranks."""

    def __init__(self, weight: Tensor, ops: ModuleType) -> None:
        super().__init__(weight, ops)
        self.d_weight.zero_()
        self._rounded_weight = ops.to_fp8(weight)

    def losses(self, x: Tensor, targets: Tensor, d_x: Tensor, scales: Tensor) -> Tensor:
        rounded, weight = self._ops.to_fp8(x), self._rounded_weight
        losses, d_logits = self._ops.cross_entropy_to_fp8(
            fp8.product(rounded, weight.T, short_sum=True), targets
        )
        d_x.copy_(fp8.product(d_logits, weight))
        self.d_weight += fp8.product(d_logits.T, rounded)
        return losses


def head_for(weight: Tensor, ops: ModuleType, *, in_fp8: bool) -> Head:
    if in_fp8:
        return Fp8Head(weight, ops)
    if hasattr(ops, "softmax_of_product") and ops.takes_vocabulary(len(weight)):
        return FusedHead(weight, ops)
    has_one_dnn = torch.backends.mkldnn.enabled and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    if weight.is_cpu and weight.dtype == torch.float32 and has_one_dnn:
        return OneDnnHead(weight, ops)
    return Head(weight, ops)
