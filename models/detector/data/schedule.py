"""Which augmentations are on in the current epoch."""

import random

import torch

_BASE_SIZE_SHARES = 3


def multiscale_sizes(size: int) -> list[int]:
    """`size`, and the steps of 32 pixels that are within a quarter of it."""
    reach = size // 4 // 32
    return [size + 32 * step for step in range(-reach, reach + 1)]


class Schedule:
    """Heavy augmentations and multi-scale are on until the last `stg1_epochs_perc` of the epochs.

    The epoch is in shared memory. A worker's copy of an ordinary attribute would stay as it was when
    the worker started, and with persistent workers the augmentations would never stop.
    """

    def __init__(
        self, size: int, epochs: int, stg1_epochs_perc: float = 1 / 6, multiscale: bool = True
    ) -> None:
        if not 0 <= stg1_epochs_perc <= 1:
            raise ValueError(f"stg1_epochs_perc must be from 0 to 1, not {stg1_epochs_perc}")
        self.size = size
        self.sizes = multiscale_sizes(size) if multiscale else [size]
        self.first_light_epoch = epochs - round(epochs * stg1_epochs_perc)
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()

    @property
    def epoch(self) -> int:
        return int(self._epoch)

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._epoch.fill_(epoch)

    @property
    def heavy(self) -> bool:
        return self.epoch < self.first_light_epoch

    def batch_side(self, seed: int, batch: int) -> int:
        """The side of this batch's images. All ranks get the same, so none waits for a larger batch."""
        if not self.heavy:
            return self.size
        choices = self.sizes + [self.size] * (_BASE_SIZE_SHARES - 1)
        return random.Random(f"{seed} {self.epoch} {batch}").choice(choices)
