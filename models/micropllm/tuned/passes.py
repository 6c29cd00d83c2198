"""One micro-batch's forward and backward pass, written out by hand."""

from collections import deque
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from models.micropllm.model import Config
from models.micropllm.training import Mark
from models.micropllm.tuned.weights import BlockMatrices, Matrix, Weights

# Tokens whose logits exist at once: 250 MiB at the real vocabulary, and enough to fill the GPU.
HEAD_CHUNK = 4096


class _Saved(NamedTuple):
    """What a block's backward pass needs."""

    attention_input: Tensor
    attention_factor: Tensor
    attention: object
    mixed: Tensor
    mlp_inputs: list[Tensor]
    mlp_factor: Tensor
    slopes: list[Tensor]


class WeightGradients:
    """Runs weight-gradient products on side streams, where the rest of the backward pass need not wait.

    Each has few output tiles and a long sum, so alone it would fill a fraction of the GPU. Side by side
    they fill it with no split sums, and their arithmetic overlaps the main stream's memory traffic.
    """

    def __init__(self, ops: ModuleType, device: torch.device, streams: int) -> None:
        self._ops = ops
        self._idle = deque(torch.cuda.Stream(device) for _ in range(streams))
        self._busy: deque[tuple[torch.cuda.Stream, Tensor, Tensor]] = deque()

    def add(self, matrix: Matrix, d_out: Tensor, x: Tensor) -> None:
        if not self._idle and not self._busy:
            self._ops.weight_gradient(matrix, d_out, x)
            return
        if not self._idle:
            self._wait_for_oldest()
        stream = self._idle.popleft()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._ops.weight_gradient(matrix, d_out, x)
        # Holding the operands keeps the main stream from reusing their memory.
        self._busy.append((stream, d_out, x))

    def wait(self) -> None:
        while self._busy:
            self._wait_for_oldest()

    def _wait_for_oldest(self) -> None:
        stream, *_ = self._busy.popleft()
        torch.cuda.current_stream().wait_stream(stream)
        self._idle.append(stream)


class Pass:
    """Call `forward`, then `backward` once. `ops` is the module `plain` or `kernels`."""

    def __init__(self, config: Config, weights: Weights, ops: ModuleType, gradients: WeightGradients) -> None:
        self.config, self.weights, self.ops, self.gradients = config, weights, ops, gradients
        self.dtype = weights.head.cast.dtype

    def forward(self, inputs: Tensor, targets: Tensor, mark: Mark) -> Tensor:
        self.time, self.inputs = inputs.shape[1], inputs.flatten()
        stream = self.weights.embedding.index_select(0, self.inputs)
        self.saved = [self._block(block, stream) for block in self.weights.blocks]
        self.normed, self.factor = self.ops.normalise(stream, self.dtype)
        del stream  # memory peaks in the head
        mark("criterion")
        return self._head(targets.flatten())

    def _block(self, block: BlockMatrices, stream: Tensor) -> _Saved:
        """Updates the residual stream in place."""
        ops = self.ops
        attention_input, attention_factor = ops.normalise(stream, self.dtype)
        qkv = ops.project_qkv(attention_input, block.qkv.cast, self.config, self.time)
        mixed, attention = ops.attend(qkv, self.config, self.time)
        ops.add_product(stream, mixed, block.out.cast.T)

        x, mlp_factor = ops.normalise(stream, self.dtype)
        mlp_inputs, slopes = [x], []
        for layer in block.mlp[:-1]:
            x, slope = ops.gelu_layer(x, layer.cast)
            mlp_inputs.append(x)
            slopes.append(slope)
        ops.add_product(stream, x, block.mlp[-1].cast.T)
        return _Saved(attention_input, attention_factor, attention, mixed, mlp_inputs, mlp_factor, slopes)

    def _head(self, targets: Tensor) -> Tensor:
        """The mean loss. The summed loss's gradients are taken here too, while each chunk's logits exist."""
        head = self.weights.head.cast
        self.d_normed = torch.empty_like(self.normed)
        self.d_head = torch.zeros_like(head, dtype=torch.float32)
        losses = []
        for x, d_x, wanted in zip(*(t.split(HEAD_CHUNK) for t in (self.normed, self.d_normed, targets)), strict=True):
            logits = x @ head.T
            losses.append(self.ops.cross_entropy(logits, wanted))
            torch.mm(logits, head, out=d_x)
            self.ops.add_product(self.d_head, logits.T, x)
            del logits
        return torch.cat(losses).mean()

    def backward(self, d_loss: Tensor) -> None:
        """Adds to the weights' gradients, and frees each block's activations as it goes."""
        scale = d_loss / len(self.inputs)
        self.ops.add_gradient(self.weights.head, self.d_head, scale)
        d_stream = torch.zeros_like(self.normed, dtype=torch.float32)
        d_out = self.ops.normalise_backward(self.d_normed, self.normed, self.factor * scale, d_stream)
        del self.d_head, self.d_normed, self.normed
        for block in reversed(self.weights.blocks):
            d_out = self._block_backward(block, self.saved.pop(), d_out, d_stream)
        self.weights.embedding_grad.index_add_(0, self.inputs, d_stream)
        self.gradients.wait()

    def _block_backward(self, block: BlockMatrices, saved: _Saved, d: Tensor, d_stream: Tensor) -> Tensor:
        """`d` is `d_stream` in the low precision, as is the result once `d_stream` has been updated."""
        ops = self.ops
        for layer in reversed(block.mlp[1:]):
            self.gradients.add(layer, d, saved.mlp_inputs.pop())
            d = ops.gelu_backward(d, layer.cast, saved.slopes.pop())
        x = saved.mlp_inputs.pop()
        self.gradients.add(block.mlp[0], d, x)
        d = ops.normalise_backward(d @ block.mlp[0].cast, x, saved.mlp_factor, d_stream)

        self.gradients.add(block.out, d, saved.mixed)
        d = ops.attend_backward(d @ block.out.cast, saved.attention, self.config, self.time)
        x = saved.attention_input
        self.gradients.add(block.qkv, d, x)
        return ops.normalise_backward(d @ block.qkv.cast, x, saved.attention_factor, d_stream)
