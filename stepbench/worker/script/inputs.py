"""Finds the batch among a model's arguments."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch

_USUAL_NAMES = (
    "input_ids", "tokens", "pixel_values", "input_values", "input_features", "images", "image", "img",
)  # fmt: skip
_TOKEN_TYPES = (torch.int64, torch.int32)

Size = tuple[int, int]
"""Samples, and tokens. A batch that is no matrix of ids has no tokens."""


class Batch(NamedTuple):
    size: Size
    tensor: Tensor | None
    """By which it is known if the model gets it again."""


def find_batch(arguments: object) -> Batch | None:
    return next(_candidates(arguments), None)


def _candidates(value: object) -> Iterator[Batch]:
    """The likeliest first."""
    if isinstance(value, Tensor):
        if _has_samples(value):
            are_tokens = value.dim() == 2 and value.dtype in _TOKEN_TYPES
            yield Batch((len(value), value.numel() if are_tokens else 0), value)
    elif isinstance(value, Mapping):
        # A detector's batch also holds its boxes, which are more than its images.
        for name in sorted(value, key=lambda name: (name not in _USUAL_NAMES, not _is_stacked(value[name]))):
            yield from _candidates(value[name])
    elif isinstance(value, list | tuple):
        if _are_images(value):
            yield Batch((len(value), 0), value[0])
        for part in value:
            yield from _candidates(part)
    elif not isinstance(value, torch.nn.Module):
        yield from _in_an_object(value)


def _has_samples(tensor: Tensor) -> bool:
    """A vector of floats may be one sample's features, and vmap shows the model one sample of many."""
    if tensor.is_nested or tensor.dim() < (2 if tensor.is_floating_point() else 1):
        return False
    whole = tensor
    while _functorch.is_functorch_wrapped_tensor(whole):
        whole = _functorch.get_unwrapped(whole)
    return whole.numel() == tensor.numel()


def _in_an_object(value: Any) -> Iterator[Batch]:
    """PyG joins its graphs into one tensor, and says how many. Other batches hold tensors as fields."""
    if hasattr(type(value), "num_graphs"):
        yield Batch((value.num_graphs, 0), None)
    fields = getattr(value, "__dict__", {})
    yield from _candidates({name: field for name, field in fields.items() if isinstance(field, Tensor)})


def _is_stacked(value: object) -> bool:
    """Whether it is a stack of colour images."""
    return isinstance(value, Tensor) and not value.is_nested and value.dim() == 4 and value.shape[1] == 3


def _are_images(value: Sequence[object]) -> bool:
    """Detectors take a list of them, as their sizes differ."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(part, Tensor) and part.dim() == 3 and len(part) in (1, 3) for part in value)
