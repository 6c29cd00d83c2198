"""ResNet-50 under Lightning, with its defaults: a script for `stepbench recipe` to speed up."""

import argparse

import lightning
import torch
from torch import Tensor
from torchvision.models import resnet50

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch", type=int, default=128)
parser.add_argument("--side", type=int, default=224)
parser.add_argument("--steps", type=int, default=10_000)
args = parser.parse_args()


class Pictures(torch.utils.data.Dataset[tuple[Tensor, int]]):
    def __init__(self) -> None:
        self.pixels = torch.randint(256, (512, 3, args.side, args.side), dtype=torch.uint8)

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.pixels[index % len(self.pixels)], index % 1000


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = resnet50()

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        pixels, labels = batch
        return torch.nn.functional.cross_entropy(self.network(pixels / 255), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


lightning.seed_everything(0)
loader = torch.utils.data.DataLoader(Pictures(), args.batch, shuffle=True, num_workers=8, pin_memory=True)
trainer = lightning.Trainer(max_steps=args.steps, devices=1)
trainer.fit(Classifier(), loader)
