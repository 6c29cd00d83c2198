import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from tools import lock


@pytest.mark.parametrize("python", lock.PYTHONS)
def test_the_lock_satisfies_pyproject(python):
    config = tomllib.loads((lock.ROOT / "pyproject.toml").read_text())
    groups = [*config["project"]["optional-dependencies"].values(), *config["dependency-groups"].values()]
    pins = lock.current_pins(python)
    for text in [*config["project"]["dependencies"], *(text for group in groups for text in group)]:
        wanted = Requirement(text)
        version = pins.get(canonicalize_name(wanted.name))
        assert version and version in wanted.specifier, f"{text} is not locked: run ./noxw -s lock"
    assert (pins["torch"], pins["torchvision"]) == ("2.11.0", "0.26.0")


@pytest.mark.parametrize("python", lock.PYTHONS)
def test_each_package_has_one_hashed_wheel_that_fits(python):
    names, accepted = [], lock.tag_ranks(python).keys()
    for line in lock.LOCK.read_text().removeprefix(lock.HEADER).splitlines():
        text, file = re.fullmatch(r"(.*) --hash=sha256:[0-9a-f]{64}  # ([^/]+)", line).groups()
        pin = Requirement(text)
        if pin.marker is None or pin.marker.evaluate({"python_version": python}):
            name, version, _, tags = parse_wheel_filename(file)
            assert name == pin.name and version in pin.specifier and tags & accepted, line
            names.append(name)
    assert len(names) == len(set(names))
