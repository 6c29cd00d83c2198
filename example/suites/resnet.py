import itertools
from dataclasses import dataclass

import torch
from classifier import Trainer

import stepbench
from stepbench import Switch, option


@dataclass(frozen=True)
class Options:
    batch: int = option(128, "images a step", small=8, smoke=4, minimum=2)
    side: int = option(224, "of an image, in pixels", small=64, smoke=64, minimum=32)
    bf16: bool = option(False, "autocast", workload=False)
    channels_last: bool = option(False, "NHWC feature maps", workload=False)
    fused: bool = option(False, "fused AdamW", workload=False)


SWITCHES = [
    Switch("bf16", {"bf16": True}, claim="2x"),
    Switch("channels_last", {"channels_last": True}),
    Switch("fused", {"fused": True}),
]


@stepbench.benchmark(unit="img", options=Options, switches=SWITCHES, tolerance=5e-3)
def train(ctx: stepbench.Context[Options]) -> stepbench.Step:
    """One training step of torchvision's ResNet-18."""
    o = ctx.options
    trainer = Trainer(ctx.device, bf16=o.bf16, channels_last=o.channels_last, fused=o.fused)
    images = torch.randn(8, o.batch, 3, o.side, o.side, device=ctx.device)
    labels = torch.randint(1000, (8, o.batch), device=ctx.device)
    batches = itertools.cycle(zip(images, labels, strict=True))
    return stepbench.Step(run=lambda: trainer.step(*next(batches)), items=o.batch)
