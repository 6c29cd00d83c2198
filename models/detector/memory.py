"""What the encoder hands to the decoder."""

from typing import NamedTuple

from torch import Tensor


class Memory(NamedTuple):
    """The encoder's three maps, each half the size of the one before, flattened and joined."""

    tokens: Tensor  # [batch, pixels, width]
    rows: int
    columns: int
    links: list[Tensor] | None = None
    """Stand-ins for `tokens`, a chain along which the kernels that sample them hand one float32 gradient."""

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return [(self.rows >> level, self.columns >> level) for level in range(3)]
