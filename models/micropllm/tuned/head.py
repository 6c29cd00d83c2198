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
        self.d_weight = torch.zeros_like(weight, dtype=torch.float32)

    def losses(self, x: Tensor, targets: Tensor, d_x: Tensor) -> Tensor:
        """Each token's loss. Its gradient is written to `d_x`."""
        logits = x @ self._weight.T
        losses = self._ops.cross_entropy(logits, targets)
        torch.mm(logits, self._weight, out=d_x)
        self._ops.add_product(self.d_weight, logits.T, x)
        return losses


class OneDnnHead(Head):
    """For fp32 on a CPU. PyTorch's own products are MKL's, which took twice as long on an AMD EPYC."""

    def losses(self, x: Tensor, targets: Tensor, d_x: Tensor) -> Tensor:
        logits = _one_dnn_linear(x, self._weight)
        losses = self._ops.cross_entropy(logits, targets)
        d_x.copy_(_one_dnn_linear(logits, self._weight.T))
        self._ops.add_product(self.d_weight, logits.T, x)
        return losses


def _one_dnn_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


class Fp8Head(Head):
    """Every scale comes from the tensor in hand, so there is no history to save or to keep equal on ranks."""

    def __init__(self, weight: Tensor, ops: ModuleType) -> None:
        super().__init__(weight, ops)
        self._rounded_weight = ops.to_fp8(weight)

    def losses(self, x: Tensor, targets: Tensor, d_x: Tensor) -> Tensor:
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
    has_one_dnn = torch.backends.mkldnn.enabled and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    if weight.is_cpu and weight.dtype == torch.float32 and has_one_dnn:
        return OneDnnHead(weight, ops)
    return Head(weight, ops)
