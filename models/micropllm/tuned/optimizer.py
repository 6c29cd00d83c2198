"""The tuned step's optimiser, which schedulers and checkpoints can take for `torch.optim.AdamW`."""

from typing import Any

import torch

from models.micropllm.training import BETAS, EPS, LEARNING_RATE, WEIGHT_DECAY
from models.micropllm.tuned import plain
from models.micropllm.tuned.model import TunedMicroPLLM
from models.micropllm.tuned.weights import Span
from models.runtime.optimizers import DeviceRates, Groups, load_in_place, parameter_groups


class FlatAdamW(torch.optim.AdamW):
    """Its `step` clips, updates and clears the gradient in one pass over the model's flat buffers."""

    # So a GradScaler hands over `found_inf`, and does not wait for the device to decide by itself.
    _step_supports_amp_scaling = True

    def __init__(self, model: TunedMicroPLLM, groups: Groups) -> None:
        super().__init__(parameter_groups(model, groups), LEARNING_RATE, BETAS, EPS, WEIGHT_DECAY)
        self._model = model
        flat = model.weights.flat
        self._mean, self._square = torch.zeros_like(flat), torch.zeros_like(flat)
        self._steps = flat.new_zeros(())
        for parameter, place in model.weights.places.items():
            self.state[parameter] = {
                "step": self._steps,
                "exp_avg": self._mean[place].view_as(parameter),
                "exp_avg_sq": self._square[place].view_as(parameter),
            }
        self.rates = DeviceRates(self, flat.device)
        self.avoids_kernel = False
        """Whether to update as the plain path does, whichever path the model takes."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise ValueError("the tuned step's optimiser takes no closure")
        weights = self._model.weights
        spans = self._spans()
        weights.gather_parameters()
        weights.gather_gradients()
        self.rates.send()
        scale = getattr(self, "grad_scale", None)
        if scale is not None:
            weights.flat_grad.div_(scale)
        skip = getattr(self, "found_inf", None)
        ops = plain if self.avoids_kernel else self._model.ops
        ops.clip_and_update(
            weights.flat, weights.flat_grad, self._mean, self._square, self._steps, spans, skip
        )

    def _spans(self) -> list[Span]:
        """Neighbours in one group are updated together, so with a single group there is a single span."""
        spans = []
        for group, rate in zip(self.param_groups, self.rates.tensors, strict=True):
            if group["amsgrad"] or group["maximize"]:
                raise ValueError("the tuned step's optimiser has neither amsgrad nor maximize")
            places: list[slice] = []
            for name, parameter in zip(group["param_names"], group["params"], strict=True):
                if not parameter.requires_grad:
                    raise ValueError(f"{name} is frozen: set trainer.optimizer to one of torch.optim's")
                place = self._model.weights.places[parameter]
                if places and places[-1].stop == place.start:
                    place = slice(places.pop().start, place.stop)
                places.append(place)
            spans += [
                Span(place, rate, group["betas"], group["eps"], group["weight_decay"]) for place in places
            ]
        return spans

    def state_dict(self) -> dict[str, Any]:
        """PyTorch's AdamW advances each parameter's count, so they cannot share one there."""
        saved = super().state_dict()
        saved["state"] = {key: state | {"step": self._steps.clone()} for key, state in saved["state"].items()}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        counts = [float(state["step"]) for state in state_dict["state"].values() if state]
        if counts and (len(counts) != len(self.state) or len(set(counts)) > 1):
            raise ValueError("the saved parameters have had unequal numbers of steps, as if some were frozen")
        load_in_place(self, state_dict)
