"""The oldest torch that a side can run on. stepbench's own environment needs a later one."""

import re

from stepbench.errors import BadInput

OLDEST = (2, 6)  # before it, a function that torch.compile skipped cannot be told from a compiled one


def release(version: str) -> tuple[int, ...]:
    """NVIDIA's containers have builds such as 2.6.0a0, which count as that release."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def require(version: str, python: str) -> None:
    if release(version) < OLDEST:
        raise BadInput(f"{python} has torch {version}, and stepbench needs {OLDEST[0]}.{OLDEST[1]} or later")
