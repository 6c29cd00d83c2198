"""Triton and Gluon kernels for Hopper.

Each function, but those of `loss`, has a namesake in `plain` that says what it computes. The stream and its
gradient are each a `portable.split.Split`.
"""

from models.micropllm.tuned.kernels.attention import attend
from models.micropllm.tuned.kernels.attention_backward import attend_backward
from models.micropllm.tuned.kernels.loss import softmax_of_product, takes_vocabulary
from models.micropllm.tuned.kernels.parameters import (
    add_gradient,
    cast_weights,
    clip_and_update,
    weight_gradients,
)
from models.micropllm.tuned.kernels.products import (
    add_to_stream,
    gelu_backward,
    gelu_layer,
    product,
    project_qkv,
)
from models.micropllm.tuned.kernels.rows import (
    cross_entropy,
    embed,
    final_norm_backward,
    norm_backward,
    normalise,
)
from models.micropllm.tuned.portable.fp8 import cross_entropy_to_fp8, to_fp8
from models.micropllm.tuned.portable.layers import add_product
from models.micropllm.tuned.portable.split import add_to_rows, zero_stream

SPREADS_WEIGHT_GRADIENTS = False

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
    "softmax_of_product",
    "takes_vocabulary",
    "to_fp8",
    "weight_gradients",
    "zero_stream",
]
