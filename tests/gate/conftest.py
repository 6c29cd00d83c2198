import pytest

from stepbench.heat import shared_nursery
from stepbench.project import Project
from stepbench.side import Side


@pytest.fixture(scope="module")
def side(shared_workspace, request):
    """The module's `BENCHMARK`, which its `SUITE` declares."""
    shared_workspace.write({"suites/toy.py": request.module.SUITE})
    return Side(Project(shared_workspace.root), request.module.BENCHMARK, device="cpu", threads=1)


@pytest.fixture(scope="module")
def nursery(side):
    with shared_nursery(side) as shared:
        yield shared
