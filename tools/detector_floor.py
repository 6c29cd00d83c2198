"""Works out the least time that a card's memory allows the detector's step. It needs no GPU.

Usage: python -m tools.detector_floor

Each convolution, product and attention reads its operands and writes its result once, in bf16. All that lies
between them is taken to be fused in for nothing, and nothing to stay in the card's cache.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from models.detector import synthetic
from models.detector.config import CriterionConfig, DetectorConfig
from models.detector.model import Detector
from models.detector.training import Speedups, Trainer, TrainingConfig
from stepbench.core import peaks

BATCH, SIDE = 32, 512
CARDS = ("NVIDIA H100 80GB HBM3", "NVIDIA H200")
_PRODUCTS = ("convolution", "convolution_backward", "mm", "addmm", "bmm", "baddbmm")
# In fp32. Clipping reads the gradient, AdamW reads four values and writes three, the EMA two and one.
_UPDATE_BYTES_A_WEIGHT = 4 * (1 + 7 + 3)


class _Traffic(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name in _PRODUCTS or "attention" in name:
            tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
            self.bytes += sum(tensor.numel() for tensor in tensors) * torch.bfloat16.itemsize
        return result


def _bytes_of_the_passes(model: Detector, images: int) -> int:
    speedups = Speedups(vectorised_criterion=True, static_shapes=True)
    trainer = Trainer(model, CriterionConfig(), TrainingConfig(precision="fp32"), speedups)
    batch = synthetic.batch(images, SIDE, torch.device("cpu"), torch.Generator().manual_seed(0))
    with _Traffic() as traffic:
        trainer.backward(batch)
    return traffic.bytes


def main() -> None:
    model = Detector(DetectorConfig())
    # With static shapes every image adds the same, so two small batches give any.
    two, three = (_bytes_of_the_passes(model, images) for images in (2, 3))
    passes = two + (BATCH - 2) * (three - two)
    update = _UPDATE_BYTES_A_WEIGHT * sum(parameter.numel() for parameter in model.parameters())
    print(f"{passes / 1e9:.1f} GB for the passes and {update / 1e9:.2f} GB for the update")
    for card in CARDS:
        bandwidth = peaks.peak_bandwidth(card)
        assert bandwidth
        print(f"{card}: {1000 * (passes + update) / bandwidth:.1f} ms")


if __name__ == "__main__":
    main()
