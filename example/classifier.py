"""Stands for your training code, which knows nothing of stepbench."""

import torch
import torch.nn.functional as F
import torchvision


class Trainer:
    def __init__(self, device: torch.device, *, bf16: bool, channels_last: bool, fused: bool) -> None:
        self.bf16 = bf16
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        self.model = torchvision.models.resnet18().to(device, memory_format=self.layout)
        self.optimiser = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=fused or None)

    def step(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bf16):
            logits = self.model(images.contiguous(memory_format=self.layout))
            loss = F.cross_entropy(logits, labels)
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        return loss.detach()
