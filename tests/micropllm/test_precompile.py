import gc
import threading

import pytest
import torch

from models.runtime.compilers import is_known_triton_release
from models.runtime.precompile import precompile

triton = pytest.importorskip("triton")


@pytest.mark.skipif(not is_known_triton_release(), reason="under another Triton nothing is compiled ahead")
def test_only_the_named_packages_kernels_are_compiled_instead_of_launched(monkeypatch, tmp_path):
    from triton.backends.compiler import GPUTarget

    from models.detector.kernels.assignment import solve
    from models.micropllm.tuned import kernels

    class Launched(Exception):
        pass

    launchers = []

    class NoDriver:
        get_current_device = get_current_stream = lambda *_: -2
        get_current_target = lambda _: GPUTarget("cuda", 90, 32)  # noqa: E731

        def launcher_cls(self, source, metadata):
            launchers.append(metadata.name)
            raise Launched

    def norm_backward():
        x = torch.empty(4, 128, dtype=torch.bfloat16)
        kernels.norm_backward(x, x, torch.empty(4), x.float())

    def dry_run():
        assert not gc.isenabled()
        kernels.cross_entropy(torch.empty(4, 100), torch.zeros(4, dtype=torch.long))
        backward = threading.Thread(target=norm_backward)
        backward.start()
        backward.join()

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", NoDriver())
    precompile("models.micropllm", dry_run)
    assert sorted(launchers) == ["_cross_entropy", "_norm_backward"]
    with pytest.raises(Launched):
        precompile(kernels.__name__, lambda: solve(torch.ones(1, 1, 2, 2), torch.ones(1, dtype=torch.long)))
    with pytest.raises(Launched):
        norm_backward()
    assert gc.isenabled()


@pytest.mark.skipif(not is_known_triton_release(), reason="under another Triton nothing is compiled ahead")
def test_kernels_are_compiled_for_the_card_in_use_and_not_for_the_first(monkeypatch, tmp_path):
    """Compiled as for the older card, a kernel that starts early would not wait for the one before."""
    from triton.backends.compiler import GPUTarget

    from models.detector.kernels.bias import sum_rows

    class TwoCards(threading.local):
        device = -86  # each thread's, until it sets another

        def set_current_device(self, device):
            self.device = device

        def get_current_device(self):
            return self.device

        def get_current_target(self):
            return GPUTarget("cuda", -self.device % 100, 32)

        get_current_stream = launcher_cls = lambda *_: None

    driver = TwoCards()
    driver.set_current_device(-190)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", driver.get_current_device)
    monkeypatch.setattr(torch.cuda, "set_device", driver.set_current_device)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    precompile("models.detector", lambda: sum_rows(torch.empty(4, 16), torch.float32))
    assert {"griddepcontrol.wait" in ptx.read_text() for ptx in tmp_path.rglob("*.ptx")} == {True}
