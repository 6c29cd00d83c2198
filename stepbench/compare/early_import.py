"""Imports torch's compiler once for all of a run's variants.

Every `torch.optim` optimiser imports it, as does torchvision, and that takes each worker seconds.
"""

from collections.abc import Sequence

from stepbench.core.project import Project
from stepbench.core.side import Side
from stepbench.measure.live import LiveSide
from stepbench.process.launcher import Launcher

_READ_ON_IMPORT = ("TORCH", "TRITON_")


def _top_level_names(project: Project) -> list[str]:
    """All that may hide a library, as it is not yet known what the project imports."""
    names = {path.stem for pattern in ("*", "src/*") for path in project.root.glob(pattern)}
    return sorted(names - {"stepbench"})  # a worker runs this harness, whatever its project holds


def start(launcher: Launcher, sides: Sequence[Side]) -> None:
    if sides:
        imports = {"libraries": ["torch._dynamo"], "own_packages": _top_level_names(sides[0].project)}
        launcher.preload(sides, [imports])


def came_too_soon(launcher: Launcher, warm: Sequence[LiveSide]) -> bool:
    """Whether a side has set an environment variable that the compiler may have read before."""
    return any(
        name.startswith(_READ_ON_IMPORT) and launcher.preloads(live.side)
        for live in warm
        for name in live.result.settings
    )
