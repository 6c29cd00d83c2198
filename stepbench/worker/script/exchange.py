"""The folder through which the parent and a script's processes talk. Launchers drop descriptors."""

import json
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

VARIABLE = "STEPBENCH_SCRIPT"
UNSHIELDED = "STEPBENCH_UNSHIELDED"
"""Set where the system could not keep the script's writes from the real files."""
STACK_SIGNAL = signal.SIGXCPU
"""Makes a process print where it stands. Launchers and trainers have taken the usual ones."""
BOOT = Path(__file__).parent / "boot"
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Request:
    side: str
    """As JSON."""
    started: float
    """When the command was started, by the monotonic clock."""
    writable: list[str]
    """The places outside the copy that are written for real, such as compile caches."""
    created: list[str]
    """The files outside the copy that earlier starts of the script made."""


class Exchange:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.request = folder / "request"
        self.calls = folder / "calls"
        self.replies = folder / "replies"
        self.hooked = folder / "hooked"
        """Exists once a Python has loaded the hook."""
        self._held = folder / "held"
        self._released = folder / "released"
        self.steps = folder / "steps"
        """Made by the one process that is measured, which keeps its count of steps there."""
        self.bystander = folder / "bystander"
        """Exists if a process that is none of its ranks has ended a step too."""
        self.failure = folder / "failure"
        """The first exception that ended a process, as JSON."""
        self.written = folder / "written"
        """The paths outside the copy that were written, each with whether it was new, as lines of JSON."""

    def read_request(self) -> Request:
        return Request(**json.loads(self.request.read_bytes()))

    def steps_taken(self) -> int:
        if not self.steps.exists():
            return 0
        return int(self.steps.read_bytes() or 0)

    def release(self) -> None:
        self.leave_once(self._released.name, time.monotonic())

    def hold(self) -> None:
        """Waits until the parent releases the script."""
        self.leave_once(self._held.name, time.monotonic())
        while not self._released.exists():
            time.sleep(_POLL_SECONDS)

    def seconds_held(self, before: float) -> float:
        if not (self._held.exists() and self._released.exists()):
            return 0
        end = min(float(self._released.read_bytes()), before)
        return max(end - float(self._held.read_bytes()), 0)

    def leave_once(self, name: str, value: Any) -> Any:
        """Of all processes that leave a value under one name, each gets the first one's."""
        draft = self.folder / f"{name}.{os.getpid()}"
        draft.write_text(json.dumps(value))
        try:
            os.link(draft, self.folder / name)
        except FileExistsError:
            return json.loads((self.folder / name).read_bytes())
        return value
