"""Splits a global batch between ranks. Every rank computes the same split from the same measurements."""

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stepbench.ddp.job import ACCUM, LAST_MICRO_BATCH, MICRO_BATCH
from stepbench.errors import BadInput


class Share(NamedTuple):
    micro_batch: int
    accum: int
    last_micro_batch: int | None = None

    @classmethod
    def of(cls, options: object) -> "Share":
        """What a benchmark's options ask for."""
        size = next((getattr(options, name) for name in MICRO_BATCH if hasattr(options, name)), 1)
        return cls(size, getattr(options, ACCUM, 1), getattr(options, LAST_MICRO_BATCH, None))

    @classmethod
    def filling(cls, samples: int, micro_batch: int) -> "Share":
        """Full micro-batches, and the samples that are left in the last."""
        full, before_last = divmod(samples - 1, micro_batch)
        return cls(min(micro_batch, samples), full + 1, before_last + 1)

    @property
    def last(self) -> int:
        return self.last_micro_batch or self.micro_batch

    @property
    def samples(self) -> int:
        return self.micro_batch * (self.accum - 1) + self.last

    @property
    def weights(self) -> list[float]:
        """Each micro-batch's part of the samples."""
        if self.last_micro_batch is None:
            return [1 / self.accum] * self.accum
        return [self.micro_batch / self.samples] * (self.accum - 1) + [self.last / self.samples]


@dataclass(frozen=True)
class Speed:
    """One rank's seconds a micro-batch at rising sizes, of which the last is the largest that it may use."""

    sizes: list[int]
    seconds: list[float]
    update_seconds: float

    @functools.cached_property
    def _by_size(self) -> list[float]:
        # Below the smallest size measured this gives that size's time, which errs on the slow side.
        return np.interp(range(self.sizes[-1] + 1), self.sizes, self.seconds).tolist()

    def expected(self, share: Share) -> float:
        before_last = (share.accum - 1) * self._by_size[share.micro_batch]
        return before_last + self._by_size[share.last] + self.update_seconds

    def corrected(self, share: Share, seconds: float) -> "Speed":
        """Scaled so that it expects the `seconds` that whole steps on `share` took."""
        factor = seconds / self.expected(share)
        return Speed(self.sizes, [each * factor for each in self.seconds], self.update_seconds * factor)

    def ways(self, most: int, accumulates: bool, short_last: bool) -> dict[int, tuple[float, Share]]:
        """The quickest way to take each number of samples up to `most`, and its seconds."""
        found: dict[int, tuple[float, Share]] = {}
        for size in range(min(self.sizes[-1], most), 0, -1):
            if short_last:
                shares = [Share.filling(samples, size) for samples in range(size, most + 1)]
            else:
                most_accum = most // size if accumulates else 1
                shares = [Share(size, accum) for accum in range(1, most_accum + 1)]
            for share in shares:
                seconds = self.expected(share)
                if share.samples not in found or seconds < found[share.samples][0]:
                    found[share.samples] = seconds, share
        return found


def equal(total: int, largest: Sequence[int], accumulates: bool, *, short_last: bool = False) -> list[Share]:
    """Shares that differ by one sample at most, each in the largest micro-batches that it can have."""
    shares = []
    each, left_over = divmod(total, len(largest))
    for rank, limit in enumerate(largest):
        samples = each + 1 if rank < left_over else each
        if short_last:
            shares.append(Share.filling(samples, limit))
            continue
        size = samples
        if accumulates:
            size = max(n for n in range(1, limit + 1) if samples % n == 0)
        shares.append(Share(size, samples // size))
    return shares


def _totals(choices: Sequence[Sequence[int]]) -> list[int]:
    """For the first 0, 1, 2... ranks, the numbers of samples that they can take together, as set bits."""
    reached = [1]
    for counts in choices:
        bits = 0
        for count in counts:
            bits |= reached[-1] << count
        reached.append(bits)
    return reached


def _includes(totals: int, samples: int) -> bool:
    return samples >= 0 and bool(totals >> samples & 1)


def fastest(
    total: int, speeds: Sequence[Speed], accumulates: bool, *, short_last: bool = False
) -> list[Share]:
    """The shares of exactly `total` samples with which the last rank finishes soonest."""
    ways = [speed.ways(total - len(speeds) + 1, accumulates, short_last) for speed in speeds]

    def within(deadline: float) -> list[list[int]]:
        return [[count for count, (seconds, _) in way.items() if seconds <= deadline] for way in ways]

    def can_be_met(deadline: float) -> bool:
        return _includes(_totals(within(deadline))[-1], total)

    deadlines = sorted({seconds for way in ways for seconds, _ in way.values()})
    first = bisect.bisect_left(deadlines, True, key=can_be_met)
    if first == len(deadlines):
        raise BadInput(
            f"a global batch of {total} does not fit: the ranks have room for "
            f"{', '.join(str(speed.sizes[-1]) for speed in speeds)} samples, "
            "and this benchmark has no accum option"
        )
    choices = within(deadlines[first])
    reached = _totals(choices)
    shares = []
    for rank in reversed(range(len(speeds))):
        possible = [count for count in choices[rank] if _includes(reached[rank], total - count)]
        seconds_a_sample = {count: ways[rank][count][0] / count for count in sorted(possible)}
        count = min(seconds_a_sample, key=seconds_a_sample.__getitem__)
        shares.append(ways[rank][count][1])
        total -= count
    return shares[::-1]
