"""Makes all ranks take their turns together. Rank 0 is measured, and the others wait at a step's end for it.

A rank that ran ahead would leave a collective spinning on its card during the other side's turn.
"""

import contextlib
import json
import os
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from stepbench.errors import BadInput
from stepbench.worker.objects import live


def place() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    if not (dist.is_available() and dist.is_initialized()):
        return 0, 1
    ranks = dist.get_world_size()
    if int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) < ranks:
        raise BadInput(f"its {ranks} ranks span several machines, and a script's must all run on this one")
    return dist.get_rank(), ranks


def split_the_model() -> bool:
    """Whether several ranks work on one batch, under torch's tensor or pipeline parallelism."""
    pipelining = sys.modules.get("torch.distributed.pipelining")
    if pipelining and live(pipelining.PipelineStage):
        return True
    return any(map(_is_tensor_parallel, live(nn.Module)))


def _is_tensor_parallel(module: nn.Module) -> bool:
    """torch's styles that split a layer leave a hook on it, which lays its input out."""
    hooks = vars(module).get("_forward_pre_hooks", {}).values()
    return any(getattr(hook, "__qualname__", "").startswith("distribute_module.") for hook in hooks)


def _open(path: Path, mode: int) -> Connection:
    """Waits for the other end."""
    with contextlib.suppress(FileExistsError):
        os.mkfifo(path)
    return Connection(os.open(path, mode), readable=mode == os.O_RDONLY, writable=mode == os.O_WRONLY)


class Followers:
    """Rank 0's end."""

    def __init__(self, folder: Path, ranks: int) -> None:
        self._orders = [_open(folder / f"orders-{rank}", os.O_WRONLY) for rank in range(1, ranks)]
        self._reports = [_open(folder / f"reports-{rank}", os.O_RDONLY) for rank in range(1, ranks)]

    def gather(self) -> list[Any]:
        return [json.loads(report.recv_bytes()) for report in self._reports]

    def go_on(self) -> None:
        for orders in self._orders:
            orders.send_bytes(b"")


class Follower:
    def __init__(self, folder: Path, rank: int) -> None:
        self._orders = _open(folder / f"orders-{rank}", os.O_RDONLY)
        self._reports = _open(folder / f"reports-{rank}", os.O_WRONLY)

    def report(self, value: Any) -> None:
        self._reports.send_bytes(json.dumps(value).encode())

    def wait(self) -> None:
        self._orders.recv_bytes()
