"""The ways of older torch releases, as far as the pinned one still has them."""

import pytest
import torch

from stepbench.core import oldest_torch
from stepbench.worker import releases


@pytest.mark.parametrize(
    ("version", "release"), [("2.6.0a0+ecf3bae40a.nv25.1", (2, 6)), ("2.10.0+cpu", (2, 10))]
)
def test_a_build_counts_as_its_release(version, release):
    assert oldest_torch.release(version) == release
    oldest_torch.require(version, "python")


@pytest.mark.parametrize("release", [(2, 8), (2, 11)])
def test_tf32s_defaults_are_read_alike_from_the_older_flags_and_the_newer(monkeypatch, release):
    monkeypatch.setattr(releases, "_RELEASE", release)
    assert not releases.uses_tf32(torch.backends.cuda.matmul)
    assert releases.uses_tf32(torch.backends.cudnn)
