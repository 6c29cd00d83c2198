"""What `detector/criterion` runs: from targets on the host to the gradients of the predictions."""

import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from models.detector.config import CriterionConfig
from models.detector.criterion import reference, terms, tuned
from models.detector.data.batch import Target
from models.detector.decoder import Groups
from models.detector.model import Predictions
from models.detector.targets import bucket, pad_targets
from models.runtime.graphs import Recording

Mark = Callable[[str], None]


def _with_gradients(losses: dict[str, Tensor], predictions: Predictions, mark: Mark) -> Tensor:
    loss = terms.total(losses)
    mark("backward")
    torch.autograd.grad(loss, list(itertools.chain(*predictions)))
    return loss.detach()


def eager(
    variant: str | None, predictions: Predictions, config: CriterionConfig, mark: Mark
) -> Callable[[Sequence[Target]], Tensor]:
    device = predictions.ordinary.logits.device

    def run(targets: Sequence[Target]) -> Tensor:
        mark("criterion")
        if variant == "tuned":
            losses = tuned.criterion(predictions, pad_targets(targets, config).to(device), config)
        else:
            losses = reference.criterion(predictions, targets, config)
        return _with_gradients(losses, predictions, mark)

    return run


class Captured:
    """The tuned criterion as the tuned step runs it: padded to a bucket, and replayed as a CUDA graph."""

    def __init__(self, predictions: Predictions, config: CriterionConfig, like: Sequence[Target]) -> None:
        self._config = config
        self._device = predictions.ordinary.logits.device
        self._capacity = bucket(max(len(target.labels) for target in like))
        self._fixed = pad_targets(like, config, self._capacity).to(self._device)
        slots = len(self._fixed.slot_groups)
        denoising = Groups(*(_padded(part, slots) for part in predictions.denoising))
        self._predictions = Predictions(predictions.ordinary, denoising)
        self._recording: Recording | None = None

    def _on_device(self) -> Tensor:
        losses = tuned.criterion(self._predictions, self._fixed, self._config)
        return _with_gradients(losses, self._predictions, lambda stage: None)

    def __call__(self, targets: Sequence[Target]) -> Tensor:
        for fixed, part in zip(self._fixed, pad_targets(targets, self._config, self._capacity), strict=True):
            fixed.copy_(part.pin_memory(), non_blocking=True)
        if self._recording is None:
            _, self._recording = Recording.after_running(self._on_device)
        self._recording.replay()
        return self._recording.result.clone()


def _padded(part: Tensor, slots: int) -> Tensor:
    """[groups, batch, queries, ...] with queries added, which count for nothing."""
    after_the_queries = (0, 0) * (part.ndim - 3)
    padding = (*after_the_queries, 0, slots - part.shape[2])
    return F.pad(part.detach(), padding, value=0.5).requires_grad_()
