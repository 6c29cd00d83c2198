"""The training step: the reference, and the best that stock PyTorch makes of it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from models.micropllm.model import Config, MicroPLLM, cross_entropy

LEARNING_RATE = 1e-4
BETAS, EPS, WEIGHT_DECAY = (0.9, 0.999), 1e-8, 0.01  # torch.optim.AdamW's defaults
MAX_GRAD_NORM = 1.0

Mark = Callable[[str], None]
"""Told the name of each stage of a step as it starts."""


def no_mark(stage: str) -> None:
    pass


class Trainer:
    """A step is `accumulate` for each micro-batch, then `update`.

    `model` holds the weights. `module` is what `accumulate` calls: the model, unless a wrapper such as
    DistributedDataParallel has been put in its place.
    """

    def __init__(self, model: MicroPLLM, dtype: torch.dtype, mark: Mark) -> None:
        self.model = model
        self.module: Callable[..., Tensor] = model
        self.device = model.cos.device
        self.dtype = dtype
        self.mark = mark

    def step(self, batch: Tensor) -> Tensor:
        """Train on host tokens [micro-batches, sequences, time + 1]. Returns the mean loss, with no sync."""
        return self.train_on(self.transfer(batch))

    def transfer(self, batch: Tensor) -> Tensor:
        self.mark("transfer")
        if self.device.type == "cuda":
            return batch.pin_memory().to(self.device, non_blocking=True)
        return batch.to(self.device)

    def train_on(self, batch: Tensor) -> Tensor:
        losses = [self.accumulate(tokens, 1 / len(batch)) for tokens in batch]
        self.update()
        return torch.stack(losses).sum()

    def accumulate(self, tokens: Tensor, weight: float) -> Tensor:
        """Add the gradient of `weight` times the mean loss of [sequences, time + 1]; return that product."""
        self.mark("forward")
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            loss = self.loss(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()) * weight
        self.mark("backward")
        loss.backward()
        return loss.detach()

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return self.module(inputs, targets)

    def update(self) -> None:
        """Clip the gradients, apply AdamW and clear them."""
        raise NotImplementedError

    def remarks(self) -> dict[str, str]:
        """What a reader of this step's time should know."""
        return {}


class Reference(Trainer):
    """Eager, with every block checkpointed, fp32 logits and plain AdamW."""

    def __init__(
        self, config: Config, device: torch.device, dtype: torch.dtype, mark: Mark = no_mark
    ) -> None:
        super().__init__(MicroPLLM(config, checkpointed=True).to(device), dtype, mark)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), LEARNING_RATE, BETAS, EPS, WEIGHT_DECAY)

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        logits = self.module(inputs)
        self.mark("criterion")
        return cross_entropy(logits, targets)

    def update(self) -> None:
        self.mark("optimiser")
        nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()


class Stock(Trainer):
    """`torch.compile` over model and loss, with CUDA graphs if `graphs`, and fused AdamW."""

    def __init__(
        self,
        config: Config,
        device: torch.device,
        dtype: torch.dtype,
        mark: Mark = no_mark,
        *,
        graphs: bool = True,
    ) -> None:
        super().__init__(MicroPLLM(config).to(device), dtype, mark)
        mode = "reduce-overhead" if graphs and device.type == "cuda" else None
        self.module = torch.compile(self.model, mode=mode, fullgraph=True, dynamic=False)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), LEARNING_RATE, BETAS, EPS, WEIGHT_DECAY, fused=True
        )
        # A replay overwrites the graph's outputs, so accumulated gradients need storage of their own.
        for parameter in self.model.parameters():
            parameter.grad = torch.zeros_like(parameter)

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return self.module(inputs, targets)

    def update(self) -> None:
        self.mark("optimiser")
        nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)
