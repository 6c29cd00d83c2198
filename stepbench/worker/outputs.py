"""Turns what a step returns into small JSON values that two runs can be compared by."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_WHOLE = 16
_SAMPLE = 65_536


class NonFinite(Exception):
    """Its argument is the value."""


def _tensor(tensor: torch.Tensor) -> Any:
    tensor = tensor.detach()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if tensor.numel() <= _WHOLE:
        return plain(tensor.item() if tensor.numel() == 1 else tensor.tolist())
    if tensor.is_floating_point():
        plain([extreme.item() for extreme in tensor.aminmax()])
    # Sums of one sign do not cancel, so a relative tolerance suits them; the ramp makes order matter.
    sample = tensor.flatten()[:: math.ceil(tensor.numel() / _SAMPLE) | 1].cpu().double()
    sample = sample * torch.linspace(1, 2, len(sample), dtype=torch.float64, device="cpu")
    return {
        "shape": "x".join(map(str, tensor.shape)),
        "positive": sample.clamp(min=0).mean().item(),
        "negative": sample.clamp(max=0).mean().item(),
    }


def plain(value: object) -> Any:
    """Raises NonFinite on a NaN or an infinity. What cannot be compared becomes None."""
    if isinstance(value, torch.Tensor):
        return _tensor(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return _tensor(torch.from_numpy(value.copy()))
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | int):
        return value
    if isinstance(value, numbers.Real):
        if not math.isfinite(value):
            raise NonFinite(value)
        return float(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping | type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None
