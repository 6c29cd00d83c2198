"""The tuned step's operations for any card that Triton supports.

Products and attention are PyTorch's, whose libraries have kernels for every card. All that lies between them
is fused into kernels that use only Triton's stable interface.

Each function has a namesake in `plain`, with two differences. A library's product cannot scale its rows, so
the copy of the stream is already normalised here, and `factor` serves only `norm_backward`. And in bf16 the
stream and its gradient are each a `split.Split`.
"""

from models.micropllm.tuned.plain import product
from models.micropllm.tuned.portable.attention import attend, attend_backward, project_qkv
from models.micropllm.tuned.portable.fp8 import cross_entropy_to_fp8, to_fp8
from models.micropllm.tuned.portable.layers import add_product, gelu_backward, gelu_layer, weight_gradients
from models.micropllm.tuned.portable.loss import cross_entropy
from models.micropllm.tuned.portable.norm import add_to_stream, norm_backward, normalise
from models.micropllm.tuned.portable.parameters import add_gradient, cast_weights, clip_and_update
from models.micropllm.tuned.portable.split import add_to_rows, embed, zero_stream

SPREADS_WEIGHT_GRADIENTS = True

final_norm_backward = norm_backward

__all__ = [
    "SPREADS_WEIGHT_GRADIENTS",
    "add_gradient",
    "add_product",
    "add_to_rows",
    "add_to_stream",
    "attend",
    "attend_backward",
    "cast_weights",
    "clip_and_update",
    "cross_entropy",
    "cross_entropy_to_fp8",
    "embed",
    "final_norm_backward",
    "gelu_backward",
    "gelu_layer",
    "norm_backward",
    "normalise",
    "product",
    "project_qkv",
    "to_fp8",
    "weight_gradients",
    "zero_stream",
]
