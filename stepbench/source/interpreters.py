"""A Python that a side can run on, and the packages that it has."""

import functools
import importlib.metadata
import json
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stepbench.core import oldest_torch
from stepbench.core.project import FROM_CHECKOUT
from stepbench.errors import BadInput

OLDEST_PYTHON = (3, 11)
_PROBE_SECONDS = 60
# Any Python must get through this, to be told that it is too old.
_PROBE = """
import sys
sys.path[:] = filter(None, sys.path)  # a json.py in the current folder is the user's
import json, sysconfig
print("")
print(json.dumps([sys.version_info[:3], sys.prefix, sysconfig.get_path("scripts"), sys.path]))
"""
# What a reader of a long list looks for first.
_FIRST = ("python", "torch", "triton")


@dataclass(frozen=True)
class Interpreter:
    path: str
    version: str
    prefix: str
    programs: str
    """The folder of its packages' commands."""
    packages: dict[str, str]

    @property
    def versions(self) -> dict[str, str]:
        return {"python": self.version, **self.packages}


def _header(distribution: importlib.metadata.Distribution) -> dict[str, str]:
    """Parsing every package's whole metadata, README included, takes a second."""
    metadata = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
    fields: dict[str, str] = {}
    for line in metadata[:2000].partition("\n\n")[0].splitlines():
        key, _, value = line.partition(": ")
        fields.setdefault(key, value)
    return fields


def _version(distribution: importlib.metadata.Distribution, declared: str) -> str:
    """Many commits of a package that is installed from git share one version."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    commit = origin.get("vcs_info", {}).get("commit_id")
    if commit:
        return f"{declared}@{commit[:10]}"
    return declared


def packages(search_path: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for distribution in importlib.metadata.distributions(path=list(search_path)):
        fields = _header(distribution)
        if "Name" in fields and "Version" in fields and distribution.read_text(FROM_CHECKOUT) is None:
            name = fields["Name"].lower().replace("_", "-")
            found.setdefault(name, _version(distribution, fields["Version"]))
    return dict(sorted(found.items()))


def _probe(python: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            [python, "-c", _PROBE],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BadInput(f"{python} cannot be run: {error}") from None


@functools.cache
def inspect(python: str) -> Interpreter:
    """It is refused if no worker could run on it."""
    done = _probe(python)
    try:
        version, prefix, programs, search_path = json.loads(done.stdout.splitlines()[-1])
    except (ValueError, TypeError, IndexError):
        raise BadInput(f"{python} is not a Python that works. {done.stderr[-500:]}".strip()) from None
    if tuple(version) < OLDEST_PYTHON:
        oldest = _dotted(OLDEST_PYTHON)
        raise BadInput(f"{python} is Python {_dotted(version)}, and stepbench needs {oldest} or later")
    found = packages(search_path)
    if "torch" not in found:
        raise BadInput(f"{python} has no torch installed")
    oldest_torch.require(found["torch"], python)
    return Interpreter(python, _dotted(version), prefix, programs, found)


def _dotted(version: Sequence[int]) -> str:
    return ".".join(map(str, version))


def locate(given: str) -> str:
    """The interpreter at a path, in an environment's folder, or of a name on PATH."""
    path = Path(given).expanduser()
    if (path / "bin/python").exists():
        found: str | None = str(path / "bin/python")
    else:
        found = shutil.which(os.path.expanduser(given))  # noqa: PTH111 (a Path drops a leading ./)
    if not found:
        raise BadInput(f"{given} is neither a program nor an environment with a bin/python")
    # A virtual environment's Python is a link, and following it would leave the environment.
    return inspect(str(Path(found).absolute())).path


def differences(base: Mapping[str, str], head: Mapping[str, str]) -> list[str]:
    """Such as `torch 2.11.0 -> 2.12.0`, from two interpreters' `versions`."""
    names = dict.fromkeys([*_FIRST, *sorted({*base, *head})])
    return [
        f"{name} {base.get(name, 'absent')} -> {head.get(name, 'absent')}"
        for name in names
        if base.get(name) != head.get(name)
    ]
