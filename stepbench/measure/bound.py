"""What holds a step back: its input, the host or the device."""

from dataclasses import dataclass
from typing import Literal

Bound = Literal["input", "host", "device"]
_IDLE_ENOUGH = 0.15


@dataclass(frozen=True)
class Split:
    """Seconds of a step, which add up to it."""

    input: float
    """In which the device has nothing to do, and the host waits for data."""
    host: float
    """The rest of those in which the device has nothing to do."""
    device: float

    @classmethod
    def of(cls, step: float, waiting: float, busy: float, on_gpu: bool) -> "Split":
        """A card works on while the host waits. A CPU does one thing at a time."""
        device = min(busy, step if on_gpu else step - waiting)
        starved = min(waiting, step - device)
        idle = round(step - device - starved, 9)  # or what is left of nothing would be printed
        return cls(starved, max(idle, 0), device)

    @property
    def step(self) -> float:
        return self.input + self.host + self.device

    def bound(self, on_gpu: bool) -> Bound:
        """A card that is often idle is not what holds the step back, however long it is busy."""
        other: Bound = "input" if self.input > self.host else "host"
        if on_gpu:
            return other if self.input + self.host > _IDLE_ENOUGH * self.step else "device"
        return other if max(self.input, self.host) > self.device else "device"

    def most_gain(self, cause: Bound) -> float | None:
        """The speed-up if `cause` took no time. None where it is all of the step."""
        left = self.step - getattr(self, cause)
        return self.step / left if left > 0.01 * self.step else None
