"""HGNetV2: a stem and four stages, the last three of which give feature maps at strides 8, 16 and 32."""

import torch.nn.functional as F
from torch import Tensor, nn

from models.detector.config import DetectorConfig, Stage
from models.detector.folding import foldable, folded_conv
from models.detector.layers import ConvNorm, Fusable, Tap, join_channels


def _pad_after(x: Tensor) -> Tensor:
    """A row and a column of zeros, so that a 2 x 2 window keeps the size."""
    return F.pad(x, (0, 1, 0, 1))


class Stem(Fusable):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.entry = ConvNorm(3, channels, 3, "scaled_relu", stride=2)
        self.narrow = ConvNorm(channels, channels // 2, 2, "scaled_relu")
        self.widen = ConvNorm(channels // 2, channels, 2, "scaled_relu")
        self.merge = ConvNorm(2 * channels, channels, 3, "scaled_relu", stride=2)
        self.exit = ConvNorm(channels, channels, 1, "scaled_relu")

    def forward(self, images: Tensor) -> Tensor:
        x = self.entry(images)
        if self.runs_fused_on_map(x) and foldable(self.widen.conv, x):
            from models.detector.kernels.pooling import pool_and_join

            branch = x
            for layer in (self.narrow, self.widen):
                branch = layer.normalise(folded_conv(layer.conv, branch))
            x = pool_and_join(x, branch)
        else:
            x = _pad_after(x)
            x = join_channels([F.max_pool2d(x, 2, stride=1), self.widen(_pad_after(self.narrow(x)))])
        return self.exit(self.merge(x))


def _layer(inputs: int, outputs: int, light: bool) -> nn.Module:
    if light:
        spatial = ConvNorm(outputs, outputs, 5, "scaled_relu", depthwise=True)
        return nn.Sequential(ConvNorm(inputs, outputs), spatial)
    return ConvNorm(inputs, outputs, 3, "scaled_relu")


class Block(nn.Module):
    """A chain of layers, all of whose outputs are joined and mixed."""

    def __init__(self, inputs: int, stage: Stage, layers: int, *, light: bool, residual: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            _layer(stage.middle if index else inputs, stage.middle, light) for index in range(layers)
        )
        self.squeeze = ConvNorm(inputs + layers * stage.middle, stage.channels // 2, 1, "scaled_relu")
        self.excite = ConvNorm(stage.channels // 2, stage.channels, 1, "scaled_relu")
        self.tap = Tap()
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        chain, latest = [], x
        for layer in self.layers:
            kept, read = self.tap(latest)
            chain.append(kept)
            latest = layer(read)
        mixed = self.excite(self.squeeze(join_channels([*chain, latest])))
        return mixed + x if self.residual else mixed


class Backbone(nn.Module):
    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        self.stem = Stem(config.stem)
        self.stages = nn.ModuleList()
        channels = config.stem
        for index, stage in enumerate(config.stages):
            parts: list[nn.Module] = []
            if index:
                parts.append(ConvNorm(channels, channels, 3, stride=2, depthwise=True))
            for block in range(stage.blocks):
                parts.append(
                    Block(channels, stage, config.block_layers, light=index >= 2, residual=block > 0)
                )
                channels = stage.channels
            self.stages.append(nn.Sequential(*parts))

    def forward(self, images: Tensor) -> list[Tensor]:
        x = self.stem(images)
        maps = []
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        return maps[1:]
