"""What a project sets for the whole process: threads, precision, determinism, the garbage collector."""

import contextlib
import gc
from collections.abc import Callable
from typing import Any

import torch

from stepbench.worker.objects import is_frozen
from stepbench.worker.releases import uses_tf32
from stepbench.worker.variables import VariableWatch

_READERS: dict[str, Callable[[], Any]] = {
    "torch.get_num_threads": torch.get_num_threads,
    "torch.get_num_interop_threads": torch.get_num_interop_threads,
    "float32_matmul_precision": torch.get_float32_matmul_precision,
    "cuda.matmul.allow_tf32": lambda: uses_tf32(torch.backends.cuda.matmul),
    "cudnn.allow_tf32": lambda: uses_tf32(torch.backends.cudnn),
    "cudnn.enabled": lambda: torch.backends.cudnn.enabled,
    "cudnn.benchmark": lambda: torch.backends.cudnn.benchmark,
    "cudnn.deterministic": lambda: torch.backends.cudnn.deterministic,
    "mkldnn.enabled": lambda: torch.backends.mkldnn.enabled,
    "flash attention": torch.backends.cuda.flash_sdp_enabled,
    "memory-efficient attention": torch.backends.cuda.mem_efficient_sdp_enabled,
    "cuDNN attention": torch.backends.cuda.cudnn_sdp_enabled,
    "deterministic algorithms": torch.are_deterministic_algorithms_enabled,
    "anomaly detection": torch.is_anomaly_enabled,
    "gradients enabled": torch.is_grad_enabled,
    "default dtype": lambda: str(torch.get_default_dtype()),
    "default device": lambda: str(torch.get_default_device()),
    "garbage collector (gc) enabled": gc.isenabled,
    "garbage collector (gc) thresholds": lambda: list(gc.get_threshold()),
    "garbage collector (gc) frozen": is_frozen,
}


class SettingsWatch:
    """Also notes what the project asks for, which may be just what the harness has set already."""

    def __init__(self, variables: VariableWatch) -> None:
        self._variables = variables
        self._asked: dict[str, Any] = {}
        self._watch_threads()

    def _watch_threads(self) -> None:
        original = torch.set_num_threads

        def set_num_threads(count: int) -> None:
            original(count)
            self._asked["torch.set_num_threads"] = torch.get_num_threads()

        torch.set_num_threads = set_num_threads  # type: ignore[assignment]

    def read(self) -> dict[str, Any]:
        found = {}
        for name, reader in _READERS.items():
            with contextlib.suppress(RuntimeError):
                found[name] = reader()
        return found | self._asked | self._variables.asked
