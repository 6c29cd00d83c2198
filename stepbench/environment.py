"""What produced a result: code, packages and machine."""

import datetime
import hashlib
import importlib.metadata
import os
import platform
from pathlib import Path
from typing import Any

import psutil

import stepbench
from stepbench import git, gpu
from stepbench.project import Project

_LOCKS = (
    "requirements.lock",
    "uv.lock",
    "poetry.lock",
    "pdm.lock",
    "Pipfile.lock",
    "pixi.lock",
    "conda-lock.yml",
)
_LOCK_GLOBS = (*_LOCKS, "pylock*.toml", "flake.lock", "requirements.txt")


def lock_hash(*folders: Path) -> str | None:
    """A digest of the lock files in the first of `folders` that has any."""
    for folder in folders:
        if files := sorted(file for glob in _LOCK_GLOBS for file in folder.glob(glob) if file.is_file()):
            digest = hashlib.sha256()
            for file in files:
                lines = (line.strip() for line in file.read_bytes().splitlines())
                digest.update(b"\n".join(line for line in lines if line and not line.startswith(b"#")))
            return digest.hexdigest()[:16]
    return None


def packages() -> dict[str, str]:
    found: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        # Parsing every package's whole metadata, README included, takes a second.
        header = (distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or "")[:2000]
        fields = dict(
            line.partition(": ")[::2] for line in reversed(header.partition("\n\n")[0].splitlines())
        )
        if "Name" in fields and "Version" in fields:
            found.setdefault(fields["Name"].lower().replace("_", "-"), fields["Version"])
    return dict(sorted(found.items()))


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def cores() -> list[int]:
    """Those that this process may run on."""
    return (
        sorted(os.sched_getaffinity(0))
        if hasattr(os, "sched_getaffinity")
        else list(range(os.cpu_count() or 1))
    )


def _source(root: Path) -> dict[str, Any]:
    try:
        top = git.top_level(root)
        # A virtual environment inside someone's repository does not make the bundled project theirs.
        if "site-packages" not in root.relative_to(top).parts:
            return {
                "commit": git.resolve(root, "HEAD"),
                "dirty": git.is_dirty(root),
                "lock": lock_hash(root, top),
            }
    except git.GitError:
        pass
    return {"commit": None, "dirty": None, "lock": lock_hash(root)}


def describe(project: Project) -> dict[str, Any]:
    return {
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "stepbench": stepbench.__version__,
        **_source(project.root),
        "toolchain": os.environ.get("STEPBENCH_ENVIRONMENT"),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpu": cpu_name(),
        "cores": len(cores()),
        "memory_bytes": psutil.virtual_memory().total,
        "driver": gpu.driver(),
        "gpus": gpu.cards(),
        "packages": packages(),
    }
