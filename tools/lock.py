"""Write requirements.lock from pyproject.toml. Run it as `./noxw -s lock`.

The lock is a requirements file with one line for each wheel. Nix has to know a file's name and hash before
it fetches it, which the usual list of every hash of a release does not tell.
"""

import argparse
import subprocess
import sys
import tempfile
import tomllib
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

ROOT = Path(__file__).resolve().parent.parent
LOCK = ROOT / "requirements.lock"
PYTHONS = ("3.11", "3.12", "3.13", "3.14")
MACHINE = "x86_64"  # asv publishes no wheel for Arm
GLIBC_MINOR = 28  # the oldest that torch's own wheels run on
HEADER = f"""\
# Written by `./noxw -s lock`; read by noxw, by nix/lock.nix and by `pip install -r`.
# pythons: {" ".join(PYTHONS)}
# system: {MACHINE}-linux
# glibc: 2.{GLIBC_MINOR}
"""


class Wheel(NamedTuple):
    name: str
    version: str
    file: str
    sha256: str


def current_pins(python: str) -> dict[str, str]:
    lines = LOCK.read_text().splitlines() if LOCK.exists() else []
    pins = [Requirement(line.partition(" --hash")[0]) for line in lines if " --hash" in line]
    environment = {"python_version": python}
    return {
        pin.name: next(iter(pin.specifier)).version
        for pin in pins
        if pin.marker is None or pin.marker.evaluate(environment)
    }


def tag_ranks(python: str) -> dict[tags.Tag, int]:
    """The wheel tags that this Python accepts; the lower the rank, the better the fit."""
    platforms = [f"manylinux_2_{minor}_{MACHINE}" for minor in range(GLIBC_MINOR, 4, -1)]
    platforms += [f"manylinux{year}_{MACHINE}" for year in (2014, 2010, 1)]
    version = tuple(map(int, python.split(".")))
    abi = "cp" + python.replace(".", "")
    accepted = [*tags.cpython_tags(version, [abi], platforms), *tags.compatible_tags(version, abi, platforms)]
    return {tag: rank for rank, tag in enumerate(accepted)}


def best_wheel(package: dict[str, Any], ranks: dict[tags.Tag, int]) -> Wheel:
    fitting = []
    for entry in package["wheels"]:
        file = entry.get("name") or unquote(urlsplit(entry["url"]).path.rpartition("/")[2])
        wheel = Wheel(package["name"], package["version"], file, entry["hashes"]["sha256"])
        fitting += [(ranks[tag], wheel) for tag in parse_wheel_filename(file)[3] if tag in ranks]
    return min(fitting)[1]


def resolve(python: str, preferred: dict[str, str]) -> list[Wheel]:
    with tempfile.TemporaryDirectory() as folder:
        # uv keeps the versions that it finds in its output file wherever they still fit.
        output = Path(folder, "pylock.toml")
        kept = "".join(f'[[packages]]\nname = "{name}"\nversion = "{v}"\n' for name, v in preferred.items())
        output.write_text(f'lock-version = "1.0"\ncreated-by = "uv"\n{kept or "packages = []"}')
        command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--all-extras"]
        command += [
            "--group=dev",
            "--only-binary=:all:",
            "--system-certs",
            "--quiet",
            f"--output-file={output}",
        ]
        command += [f"--python={sys.executable}", f"--python-version={python}"]
        command += [f"--python-platform={MACHINE}-manylinux_2_{GLIBC_MINOR}"]
        if subprocess.run(command, cwd=ROOT).returncode:
            sys.exit(f"{LOCK.name} is unchanged: no solution for Python {python}")
        packages = tomllib.loads(output.read_text())["packages"]
    ranks = tag_ranks(python)
    return [best_wheel(package, ranks) for package in packages]


def line(wheel: Wheel, pythons: list[str]) -> str:
    either = " or ".join(f'python_version == "{python}"' for python in pythons)
    marker = "" if len(pythons) == len(PYTHONS) else f" ; {either}"
    return f"{wheel.name}=={wheel.version}{marker} --hash=sha256:{wheel.sha256}  # {wheel.file}\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="./noxw -s lock --", description="Update requirements.lock.")
    parser.add_argument("--upgrade", nargs="*", metavar="NAME", help="move these packages, or all, forward")
    upgrade = parser.parse_args().upgrade
    users: dict[Wheel, list[str]] = defaultdict(list)
    first: dict[str, str] = {}
    for python in PYTHONS:
        pins = {} if upgrade == [] else current_pins(python)
        # Every Python prefers the first one's versions, so that figures compare where they can.
        wheels = resolve(python, first | {name: v for name, v in pins.items() if name not in (upgrade or ())})
        first = first or {wheel.name: wheel.version for wheel in wheels}
        for wheel in wheels:
            users[wheel].append(python)
    draft = LOCK.with_suffix(".tmp")
    draft.write_text(HEADER + "".join(line(wheel, pythons) for wheel, pythons in sorted(users.items())))
    draft.replace(LOCK)
    print(f"{LOCK.name}: {len(first)} packages, {len(users)} wheels")


if __name__ == "__main__":
    main()
