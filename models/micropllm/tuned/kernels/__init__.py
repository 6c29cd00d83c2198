"""Triton kernels for Hopper. Each function has a namesake in `plain` that says what it computes."""

from models.micropllm.tuned.kernels.attention import attend
from models.micropllm.tuned.kernels.attention_backward import attend_backward
from models.micropllm.tuned.kernels.parameters import add_gradient, cast_weights, clip_and_update, weight_gradient
from models.micropllm.tuned.kernels.products import add_product, gelu_backward, gelu_layer, project_qkv
from models.micropllm.tuned.kernels.rows import cross_entropy, normalise, normalise_backward

__all__ = [
    "add_gradient",
    "add_product",
    "attend",
    "attend_backward",
    "cast_weights",
    "clip_and_update",
    "cross_entropy",
    "gelu_backward",
    "gelu_layer",
    "normalise",
    "normalise_backward",
    "project_qkv",
    "weight_gradient",
]
