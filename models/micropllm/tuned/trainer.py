"""The tuned training step."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from models.micropllm.model import Config
from models.micropllm.tuned.model import Path, TunedMicroPLLM
from models.micropllm.tuned.optimizer import FlatAdamW
from models.runtime.captured import CapturedTrainer, Summing
from models.runtime.exchange import Exchange, send
from models.runtime.graphs import afterwards
from models.runtime.optimizers import DeviceRates, Groups
from models.runtime.training import Mark, no_mark

PATH_NAMES = {"hopper": "Triton", "portable": "the portable kernels", "plain": "plain PyTorch"}


class Tuned(CapturedTrainer):
    """If another optimiser is put in `optimizer`, the step uses that one and is not captured.

    Without a `path` it takes the fastest that the device allows.
    """

    model: TunedMicroPLLM
    keeps_gradients = True

    def __init__(
        self,
        config: Config,
        device: torch.device,
        dtype: torch.dtype,
        mark: Mark = no_mark,
        *,
        graphs: bool = True,
        groups: Groups | None = None,
        path: Path | None = None,
        fp8: bool = False,
    ) -> None:
        super().__init__(TunedMicroPLLM(config, device, dtype, mark, fp8=fp8), dtype, mark, graphs=graphs)
        self.optimizer = FlatAdamW(self.model, groups or {})
        self.model.path = path or self.model.path
        self.runs_on = PATH_NAMES[self.model.path]
        if not path and self.model.kernels_lack:
            self.runs_on += f", as the Hopper kernels need {self.model.kernels_lack}"

    def _device_rates(self) -> DeviceRates | None:
        return self.optimizer.rates if isinstance(self.optimizer, FlatAdamW) else None

    def join(self, exchange: Exchange, share: float) -> None:
        super().join(exchange, share)
        # The update's kernel and PyTorch's AdamW round differently, and the ranks' weights would drift apart.
        plain_ranks = self.model.flat_grad.new_full((1,), self.model.path == "plain")
        exchange(plain_ranks, True)
        if isinstance(self.optimizer, FlatAdamW):
            self.optimizer.avoids_kernel = bool(plain_ranks)

    def _summing_through(self, exchange: Exchange) -> Summing:
        """The gradient is flat already, so its buckets are stretches of it, the same on every path."""
        model = self.model

        @contextmanager
        def summing() -> Iterator[None]:
            model.gradient_ready = functools.partial(send, exchange)
            try:
                yield
            finally:
                model.gradient_ready = None
            send(exchange, model.flat_grad[: model.weights.block_bounds[0]], last=True)

        return summing

    def _micro_batch(self, index: int, tokens: Tensor, weight: float) -> Tensor:
        return self.accumulate(tokens, weight, same_weights=index > 0)

    def accumulate(self, tokens: Tensor, weight: float, *, same_weights: bool = False) -> Tensor:
        """`same_weights` promises that the weights are those of the last call, which saves casting them."""
        self.model.reuses_casts = same_weights
        try:
            return super().accumulate(tokens, weight)
        finally:
            self.model.reuses_casts = False

    def update(self) -> None:
        if not isinstance(self.optimizer, FlatAdamW):
            super().update()
            return
        self.mark("optimiser")
        if self.scaler.is_enabled():
            self.scaler.unscale_(self.optimizer)
            overflowed = ~torch.linalg.vector_norm(self.model.flat_grad).isfinite()
            afterwards(functools.partial(self._count_scaled_step, overflowed))
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def load_optimizer(self, saved: dict[str, Any]) -> None:
        if isinstance(self.optimizer, FlatAdamW):
            self.optimizer.load_state_dict(saved)
        else:
            super().load_optimizer(saved)

    def remarks(self) -> dict[str, str]:
        return super().remarks() | {"runs on": self.runs_on}
