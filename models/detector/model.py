"""The whole detector: backbone, encoder, the choice of queries, decoder."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from models.detector.backbone import Backbone
from models.detector.config import STRIDE, DetectorConfig
from models.detector.decoder import Decoder, Groups, class_head, decoder_mlp
from models.detector.denoising import NoisedQueries, all_groups, visibility
from models.detector.encoder import Encoder
from models.detector.layers import Fusable, Linear, ResidualNorm, full_precision
from models.detector.memory import Memory


class Predictions(NamedTuple):
    ordinary: Groups
    denoising: Groups
    """Has no `enc` group, and no queries if the model was given none."""

    def final(self) -> tuple[Tensor, Tensor]:
        """The last layer's logits and boxes: the detections."""
        last = len(self.ordinary.edges) - 1
        return self.ordinary.logits[last], self.ordinary.boxes[last]


def check_image_size(config: DetectorConfig, height: int, width: int) -> None:
    if height % STRIDE or width % STRIDE:
        raise ValueError(f"images of {width} x {height}: both sides must be multiples of {STRIDE}")
    places = sum((height // stride) * (width // stride) for stride in (8, 16, 32))
    if places < config.queries:
        raise ValueError(f"images of {width} x {height} have {places} places for {config.queries} queries")


@functools.cache
def _anchors(shapes: tuple[tuple[int, int], ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """[pixels, 4]: the logits of a box on every pixel, infinite for those at the image's very edge."""
    levels = []
    for level, (rows, columns) in enumerate(shapes):
        y, x = ((torch.arange(count, dtype=dtype) + 0.5) / count for count in (rows, columns))
        centres = torch.cartesian_prod(y, x).flip(1)
        levels.append(torch.cat([centres, torch.full_like(centres, 0.05 * 2**level)], 1))
    boxes = torch.cat(levels)
    inside = ((boxes > 0.01) & (boxes < 0.99)).all(1, keepdim=True)
    return boxes.logit().where(inside, torch.inf).to(device)


class Proposals(nn.Module):
    """Makes queries of the pixels that score highest."""

    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        self.queries = config.queries
        self.embed = Linear(config.width, config.width)
        self.norm = ResidualNorm(config.width)
        self.classify = class_head(config)
        self.box = decoder_mlp(config, config.width, config.width, config.width, 4).starting_at_zero()

    def forward(self, memory: Memory) -> tuple[Tensor, Tensor, Tensor]:
        """Each query's content, logits and box."""
        tokens = memory.tokens
        anchors = _anchors(
            tuple(memory.shapes), tokens.device, torch.promote_types(tokens.dtype, torch.float32)
        )
        usable = anchors[:, 0].isfinite()  # the other pixels count as zeros
        # Only the chosen pixels get a gradient, so they are embedded again and the rest is let go. This
        # avoids `no_grad`, under which autocast would cache casts of the weights that have no gradient.
        blank = self._score(tokens.new_zeros(1, tokens.shape[2]))
        chosen = self._score(tokens.detach()).where(usable, blank).topk(self.queries).indices
        picked = tokens.gather(1, chosen[..., None].expand(-1, -1, tokens.shape[2]))
        content = self.norm(self.embed(picked * usable[chosen, None]))
        return (
            content,
            full_precision(self.classify(content)),
            (self.box(content) + anchors[chosen]).sigmoid(),
        )

    def _score(self, tokens: Tensor) -> Tensor:
        return self.classify(self.norm(self.embed(tokens), rounded=True)).detach().amax(-1)


class Detector(Fusable):
    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        self.config = config
        self.backbone = Backbone(config)
        self.encoder = Encoder(config)
        self.proposals = Proposals(config)
        self.label_embedding = nn.Embedding(config.classes + 1, config.width, padding_idx=config.classes)
        self.decoder = Decoder(config)

    def fuse(self, fused: bool = True) -> "Detector":
        """Use the Triton kernels where they can run. Those for feature maps also need channels-last."""
        for module in self.modules():
            if isinstance(module, Fusable):
                module.fused = fused
        return self

    def forward(
        self, images: Tensor, noised: NoisedQueries | None = None, call: Callable[..., Any] = operator.call
    ) -> Predictions:
        """`images` is [batch, 3, height, width], in [0, 1]. Each part is run as `call(part, *inputs)`."""
        check_image_size(self.config, *images.shape[2:])
        memory = self._flatten(call(self.encoder, call(self.backbone, images)))
        content, proposed_logits, proposed_boxes = call(self.proposals, memory)

        x, boxes, visible = content.detach(), proposed_boxes.detach(), None
        if noised is not None:
            x = torch.cat([self.label_embedding(noised.labels), x], 1)
            boxes = torch.cat([noised.boxes, boxes], 1)
            visible = all_groups(noised.groups, self.config.queries)
            if not self.runs_fused(x):
                visible = visibility(visible)
        decoded = call(self.decoder, x, boxes, memory, visible)

        sizes = [x.shape[1] - self.config.queries, self.config.queries]
        denoising, ordinary = zip(*(part.split(sizes, 2) for part in decoded), strict=True)
        logits, boxes, edges = ordinary
        return Predictions(
            Groups(
                torch.cat([logits, proposed_logits[None]]), torch.cat([boxes, proposed_boxes[None]]), edges
            ),
            Groups(*denoising),
        )

    def _flatten(self, maps: list[Tensor]) -> Memory:
        tokens = [x.permute(0, 2, 3, 1).flatten(1, 2) for x in maps]
        rows, columns = maps[0].shape[2:]
        if self.runs_fused(maps[0]):
            from models.detector.kernels.deformable import linked_memory

            return linked_memory(tokens, rows, columns)
        return Memory(torch.cat(tokens, 1), rows, columns)
