"""The hybrid encoder: attention on the coarsest map, then a pass down the pyramid and one back up."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.detector.config import DetectorConfig
from models.detector.layers import (
    MLP,
    ConvNorm,
    Fusable,
    ResidualNorm,
    SelfAttention,
    Tap,
    is_channels_last,
    join_channels,
)


@functools.cache
def _positions(rows: int, columns: int, width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """[rows * columns, width]: sines and cosines of the row, then of the column."""
    frequencies = 10_000 ** -(torch.arange(width // 4, dtype=torch.float64) / (width // 4))
    grid = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
    angles = grid[:, :, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], -1).flatten(1).to(device, dtype)


class GlobalAttention(nn.Module):
    """One post-norm transformer layer over a feature map's pixels."""

    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        self.attention = SelfAttention(config.width, config.heads)
        self.attention_norm = ResidualNorm(config.width)
        self.mlp = MLP(config.width, config.feedforward, config.width, activation=F.gelu)
        self.mlp_norm = ResidualNorm(config.width)

    def forward(self, features: Tensor) -> Tensor:
        _, width, rows, columns = features.shape
        x = features.flatten(2).transpose(1, 2)
        x = self.attention_norm(x, self.attention(x, _positions(rows, columns, width, x.device, x.dtype)))
        x = self.mlp_norm(x, self.mlp(x))
        x = x.unflatten(1, (rows, columns)).permute(0, 3, 1, 2)
        return x if is_channels_last(features) else x.contiguous()


class Branch(Fusable):
    """Half of the channels go through a RepVGG block and half go around it."""

    def __init__(self, inputs: int, channels: int) -> None:
        super().__init__()
        self.entry = ConvNorm(inputs, 2 * channels, 1, "silu")
        self.wide = ConvNorm(channels, channels, 3)
        self.point = ConvNorm(channels, channels, 1)
        self.exit = ConvNorm(channels, channels, 3, "silu")

    def forward(self, x: Tensor, home: Tensor | None = None) -> Tensor:
        x = self.entry(x)
        if self.runs_fused_on_map(x):
            from models.detector.kernels.routing import fused_add, fused_halves

            through, around = fused_halves(x)
            return self.exit(fused_add(self._block(through), around), home)
        through, around = x.chunk(2, 1)
        through = through.clone()  # once, or each convolution would copy the slice, forward and backward
        return self.exit(self._block(through) + around)

    def _block(self, x: Tensor) -> Tensor:
        return F.silu(self.wide(x) + self.point(x))


class Fusion(Fusable):
    """Mixes a feature map with its neighbour in the pyramid (RepNCSPELAN4)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.entry = ConvNorm(2 * width, 2 * width, 1, "silu")
        self.first = Branch(width, width // 4)
        self.second = Branch(width // 4, width // 4)
        self.exit = ConvNorm(2 * width + width // 2, width, 1, "silu")
        self.tap = Tap()

    def forward(self, neighbour: Tensor, resident: Tensor) -> Tensor:
        x, width = self._join(neighbour, resident), resident.shape[1]
        if self.runs_fused_on_map(x) and width % 32 == 0:
            from models.detector.kernels.routing import Joining

            joining = Joining(x, [2 * width, width // 4, width // 4])
            return self.exit(joining.join(self._parts(x, width, joining.homes)))
        return self.exit(join_channels(self._parts(x, width, [None, None, None])))

    def _parts(self, x: Tensor, width: int, homes: Sequence[Tensor | None]) -> list[Tensor]:
        x, half = self.tap(self.entry(x, homes[0]), width)
        first, read = self.tap(self.first(half, homes[1]))
        return [x, first, self.second(read, homes[2])]

    def _join(self, neighbour: Tensor, resident: Tensor) -> Tensor:
        """A coarser neighbour is doubled in size first."""
        if neighbour.shape != resident.shape:
            if self.runs_fused_on_map(neighbour) and self.runs_fused_on_map(resident):
                from models.detector.kernels.routing import double_and_join

                return double_and_join(neighbour, resident)
            # Nearest-neighbour upsampling only copies, and autocast would do it in float32.
            with torch.autocast(neighbour.device.type, enabled=False):
                neighbour = F.interpolate(neighbour, scale_factor=2.0)
        return join_channels([neighbour, resident])


class Encoder(nn.Module):
    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        width = config.width
        self.project = nn.ModuleList(ConvNorm(stage.channels, width) for stage in config.stages[1:])
        self.attend = GlobalAttention(config)
        self.lateral = nn.ModuleList(ConvNorm(width, width) for _ in range(2))
        self.top_down = nn.ModuleList(Fusion(width) for _ in range(2))
        self.shrink = nn.ModuleList(
            nn.Sequential(ConvNorm(width, width), ConvNorm(width, width, 3, stride=2, depthwise=True))
            for _ in range(2)
        )
        self.bottom_up = nn.ModuleList(Fusion(width) for _ in range(2))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        fine, middle, coarse = (project(x) for project, x in zip(self.project, maps, strict=True))
        coarse = self.lateral[0](self.attend(coarse))
        middle = self.lateral[1](self.top_down[0](coarse, middle))
        fine = self.top_down[1](middle, fine)
        middle = self.bottom_up[0](self.shrink[0](fine), middle)
        coarse = self.bottom_up[1](self.shrink[1](middle), coarse)
        return [fine, middle, coarse]
