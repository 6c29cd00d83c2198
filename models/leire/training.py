"""The training step: fp16 with a gradient scaler, clipping, Muon for hidden matrices, AdamW for the rest."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from models.leire.model import Recursive
from models.leire.muon import BatchedMuon
from models.micropllm.model import MicroPLLM
from models.runtime.captured import CapturedTrainer, Summing
from models.runtime.exchange import Buckets, Exchange
from models.runtime.graphs import afterwards, is_recording
from models.runtime.optimizers import DeviceRates, at_rates, load_in_place
from models.runtime.training import Mark, no_mark

LEARNING_RATE = 3e-4
LOSS_SCALE = 2.0**14


class Optimizers:
    """Muon and AdamW as one.

    A scaler judges each optimiser by its own gradients. Clipping would then carry an overflow in one's
    gradients into the other's, which had been found finite and would be applied.
    """

    def __init__(self, model: MicroPLLM, *, fused_adamw: bool = False, batched_muon: bool = False) -> None:
        hidden = {parameter: None for parameter in model.blocks.parameters() if parameter.ndim == 2}
        rest = [parameter for parameter in model.parameters() if parameter not in hidden]
        muon = BatchedMuon if batched_muon else torch.optim.Muon
        self.muon = muon(list(hidden), LEARNING_RATE, adjust_lr_fn="match_rms_adamw")
        self.adamw = torch.optim.AdamW(rest, LEARNING_RATE, fused=fused_adamw or None)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.muon.param_groups + self.adamw.param_groups

    @property
    def updates(self) -> int:
        return max((int(state["step"]) for state in self.adamw.state.values()), default=0)

    def step(self) -> None:
        self.muon.step()
        self.adamw.step()

    def zero_grad(self, set_to_none: bool) -> None:
        self.muon.zero_grad(set_to_none)
        self.adamw.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return {"muon": self.muon.state_dict(), "adamw": self.adamw.state_dict()}


class CapturableOptimizers(Optimizers):
    """These read their rates, and whether to skip the update, on the device."""

    # So a GradScaler hands over `found_inf`, and does not wait for the device to decide by itself.
    _step_supports_amp_scaling = True

    def __init__(self, model: MicroPLLM) -> None:
        super().__init__(model, fused_adamw=True, batched_muon=True)
        self.rates = DeviceRates(cast(torch.optim.Optimizer, self), model.cos.device)

    def step(self) -> None:
        for optimizer in (self.muon, self.adamw):
            optimizer.found_inf = getattr(self, "found_inf", None)  # type: ignore[union-attr]
        for group in self.adamw.param_groups:
            group["capturable"] = is_recording()
        self.rates.send()
        with at_rates(cast(torch.optim.Optimizer, self), self.rates.tensors):
            super().step()


class LeireTrainer(CapturedTrainer):
    """The eager step. Of its subclasses, only `TunedTrainer` is captured."""

    model: MicroPLLM

    def __init__(
        self, model: MicroPLLM, dtype: torch.dtype, mark: Mark = no_mark, loss_scale: float = LOSS_SCALE
    ) -> None:
        super().__init__(model, dtype, mark, graphs=False)
        self.optimizers = self._optimizers(model)
        self.optimizer = cast(torch.optim.Optimizer, self.optimizers)
        self.scaler = torch.amp.GradScaler(self.device.type, loss_scale, enabled=dtype == torch.float16)
        self.skipped = []

    def _optimizers(self, model: MicroPLLM) -> Optimizers:
        return Optimizers(model)

    @property
    def skipped(self) -> list[bool]:
        """For each step, whether it overflowed, so that the scaler left out its update."""
        return self._skips[: self._steps].tolist()

    @skipped.setter
    def skipped(self, steps: list[bool]) -> None:
        # On the device, with room for the next step, so that no step waits to read its entry.
        self._skips = torch.tensor([*steps, False], device=self.device)
        self._steps = len(steps)

    def update(self) -> None:
        super().update()
        afterwards(self._count_step)

    def _count_scaled_step(self, overflowed: Tensor) -> None:
        super()._count_scaled_step(overflowed)
        self._skips[self._steps] = overflowed

    def _count_step(self) -> None:
        self._steps += 1
        if self._steps == len(self._skips):
            self._skips = torch.cat([self._skips, torch.zeros_like(self._skips)])

    def _summing_through(self, exchange: Exchange) -> Summing:
        """The embedding is also the head, so its gradient is the last to be complete."""
        first, *_, last = self.model.blocks
        earliest = dict.fromkeys([*last.parameters(), *self.model.ln_f.parameters()])
        latest = dict.fromkeys([*first.parameters(), *self.model.tok_emb.parameters()])
        between = [p for p in self.model.parameters() if p not in earliest and p not in latest]
        return Buckets([earliest, between, latest], exchange).summing

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"skipped": self.skipped}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.skipped = state["skipped"]

    def load_optimizer(self, saved: dict[str, Any]) -> None:
        load_in_place(self.optimizers.muon, saved["muon"])
        load_in_place(self.optimizers.adamw, saved["adamw"])


class StockTrainer(LeireTrainer):
    """`torch.compile` over model and loss, with CUDA graphs on a GPU if `graphs`, and fused AdamW.

    Each pass keeps a fixed number of tokens, so every shape is static and the model is one graph.
    """

    keeps_gradients = True

    def __init__(
        self,
        model: MicroPLLM,
        dtype: torch.dtype,
        mark: Mark = no_mark,
        loss_scale: float = LOSS_SCALE,
        *,
        graphs: bool = True,
    ) -> None:
        super().__init__(model, dtype, mark, loss_scale)
        mode = "reduce-overhead" if graphs and self.device.type == "cuda" else "default"
        self.module = torch.compile(model, mode=mode, fullgraph=True, dynamic=False)
        # A replay overwrites the graph's outputs, so accumulated gradients need storage of their own.
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)

    def _optimizers(self, model: MicroPLLM) -> Optimizers:
        return Optimizers(model, fused_adamw=True)

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return self.module(inputs, targets)


class _InStages(nn.Module):
    """The model, compiled in three parts. As one, it would give all its gradients at the very end."""

    def __init__(self, model: Recursive) -> None:
        super().__init__()
        self.model = model
        stages: list[Callable[..., Any]] = [model.begin, model.recur, model.end]
        self._stages = [torch.compile(s, fullgraph=True, dynamic=False) for s in stages]

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        begin, recur, end = self._stages
        x, router_loss = recur(begin(inputs))
        return end(x, targets) + router_loss


class TunedTrainer(LeireTrainer):
    """With `graphs`, on a GPU, the whole step is one CUDA graph, fp16's scaler included.

    Give it a `ChunkedGather`.
    """

    optimizers: CapturableOptimizers

    def __init__(
        self,
        model: Recursive,
        dtype: torch.dtype,
        mark: Mark = no_mark,
        loss_scale: float = LOSS_SCALE,
        *,
        graphs: bool = True,
    ) -> None:
        super().__init__(model, dtype, mark, loss_scale)
        self._graphs = graphs and self.device.type == "cuda"
        self.module = _InStages(model)

    def _optimizers(self, model: MicroPLLM) -> Optimizers:
        return CapturableOptimizers(model)

    def _device_rates(self) -> DeviceRates:
        return self.optimizers.rates
