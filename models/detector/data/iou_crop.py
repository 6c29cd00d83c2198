"""torchvision's IoU crop, with its search done in one go."""

from typing import Any

import numpy as np
import torch
from torchvision.transforms import v2


class QuickIoUCrop(v2.RandomIoUCrop):
    """Draws the same numbers as its parent and picks the same crop. Boxes must be corners.

    The parent tries one crop at a time, with some thirty tensor operations each. That can take as long
    as decoding the image, and a loader that decodes on the GPU would be held up by it.
    """

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        boxes = v2.get_bounding_boxes(flat_inputs)
        canvas, corners = np.array(boxes.canvas_size[::-1], np.float32), boxes.numpy()
        while (least_iou := self.options[int(torch.randint(len(self.options), (1,)))]) < 1:
            before = torch.get_rng_state()
            crop, pairs_used = self._search(
                torch.rand(2 * self.trials, 2).numpy(), canvas, corners, least_iou
            )
            # Leave the generator where the parent, which stops at its first success, would have.
            torch.set_rng_state(before)
            torch.rand(pairs_used, 2)
            if crop:
                return crop
        return {}

    def _search(
        self, pairs: np.ndarray, canvas: np.ndarray, boxes: np.ndarray, least_iou: float
    ) -> tuple[dict[str, Any], int]:
        """A trial takes a pair of random numbers for its size and, if that is allowed, one for its place."""
        sizes = np.floor(canvas * (self.min_scale + (self.max_scale - self.min_scale) * pairs))
        aspects = (sizes[:, 0].astype(np.float64) / sizes[:, 1]).tolist()
        allowed, used = [], 0
        for _ in range(self.trials):
            if self.min_aspect_ratio <= aspects[used] <= self.max_aspect_ratio:
                allowed.append(used)
                used += 1
            used += 1

        # From here on: [trial, box, x or y].
        trials = np.array(allowed, np.int64)
        size = sizes[trials, None]
        low = np.floor((canvas - size) * pairs[trials + 1, None])
        box_low, box_high = boxes[:, :2], boxes[:, 2:]
        centres = (box_low + box_high) / 2
        inside = ((low < centres) & (centres < low + size)).all(2)
        overlap = (np.minimum(low + size, box_high) - np.maximum(low, box_low)).clip(0).prod(2)
        iou = overlap / ((box_high - box_low).prod(1) + size.prod(2) - overlap)
        successes = np.flatnonzero((inside & (iou >= least_iou)).any(1))
        if not len(successes):
            return {}, used
        first = successes[0]
        place = zip(
            ("left", "top", "width", "height"), map(int, [*low[first, 0], *size[first, 0]]), strict=True
        )
        return dict(place, is_within_crop_area=torch.from_numpy(inside[first])), allowed[first] + 2
