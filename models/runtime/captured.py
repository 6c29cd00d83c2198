"""The language models' step as a CUDA graph, alone or as one of several data-parallel ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from models.runtime.exchange import Exchange
from models.runtime.graphs import Recording
from models.runtime.optimizers import DeviceRates, GraphGuard
from models.runtime.training import Batch, Mark, Trainer, tensors_of, weights_of

Summing = Callable[[], AbstractContextManager[None]]
"""What a step's last micro-batch runs inside, after which the gradients are the sums over all ranks."""


def _shapes(batch: Batch) -> str:
    return " and ".join(str(list(tokens.shape)) for tokens in tensors_of(batch))


class CapturedTrainer(Trainer, ABC):
    """With `graphs`, on a GPU, `step` replays one CUDA graph of all micro-batches and the optimiser."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, mark: Mark, *, graphs: bool) -> None:
        super().__init__(model, dtype, mark)
        self._graphs = graphs and self.device.type == "cuda"
        self._recording: Recording | None = None
        self._summing: Summing = nullcontext
        self._share = 1.0

    def _device_rates(self) -> DeviceRates | None:
        """Where the optimiser reads its rates. None for one that cannot be captured."""
        return None

    @abstractmethod
    def _summing_through(self, exchange: Exchange) -> Summing: ...

    def join(self, exchange: Exchange, share: float) -> None:
        """Train as one of several ranks, which start with equal weights.

        `share` is this rank's part of all ranks' tokens, and what its loss is multiplied by.
        """
        self._summing = self._summing_through(exchange)
        self._share = share
        self._recording = None

    def step(self, batch: Batch) -> Tensor:
        rates = self._device_rates()
        if not self._graphs or rates is None:
            return super().step(batch)
        if self._recording is None:
            return self._step_and_record(batch)
        if _shapes(batch) != _shapes(self._batch):
            raise ValueError(f"the step was captured for {_shapes(self._batch)}, not {_shapes(batch)}")
        self._guard.check(self.optimizer)
        rates.send()
        # Pinned afresh each time: the host runs ahead, and would overwrite a fixed buffer before it is read.
        for fixed, tokens in zip(tensors_of(self._batch), tensors_of(batch), strict=True):
            fixed.copy_(tokens.pin_memory(), non_blocking=True)
        self._recording.replay()
        return self._recording.result.clone()

    def _step_and_record(self, batch: Batch) -> Tensor:
        """The first step is also the graph's warm-up. Recording runs nothing, so no step is added."""
        self._batch = self.transfer(batch)
        loss, self._recording = Recording.after_running(lambda: self.train_on(self._batch))
        self._guard = GraphGuard(self.optimizer)
        return loss

    def train_on(self, batch: Batch) -> Tensor:
        weights = weights_of(batch)
        losses = []
        for index, tokens in enumerate(batch):
            with self._summing() if index == len(batch) - 1 else nullcontext():
                losses.append(self._micro_batch(index, tokens, self._share * weights[index]))
        self.update()
        return torch.stack(losses).sum()

    def _micro_batch(self, index: int, tokens: Tensor, weight: float) -> Tensor:
        return self.accumulate(tokens, weight)
