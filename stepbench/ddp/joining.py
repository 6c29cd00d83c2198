"""How ranks form a process group."""

import datetime
import os
import socket
from typing import Any

import torch
import torch.distributed as dist

# Whoever started the ranks keeps the time, and can name the one that hangs.
NEVER = datetime.timedelta(days=1)


def loopback() -> dict[str, str]:
    """The environment that keeps one machine's ranks off the network."""
    names = [name for _, name in socket.if_nameindex()]
    name = "lo0" if "lo0" in names else "lo"
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name}


def prefer_loopback() -> None:
    """For this process, unless the user has chosen an interface."""
    for name, value in loopback().items():
        os.environ.setdefault(name, value)


def as_own_host(rank: int) -> dict[str, str]:
    """The environment in which NCCL accepts ranks on one card: it takes them for hosts, and uses sockets."""
    return {"NCCL_HOSTID": f"stepbench-rank-{rank}"}


def default_backend(device: torch.device, cards_are_shared: bool = False) -> str:
    if device.type == "cpu" or cards_are_shared:
        return "gloo"
    return "nccl"


def join(store: dist.Store, rank: int, world: int, device: torch.device, backend: str) -> None:
    """Make the default process group. Returns once every rank has come."""
    card = device if backend == "nccl" else None
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=NEVER, device_id=card)


def collectives_entered() -> int:
    """A rank that holds the others up has entered fewer than they have."""
    group: Any = dist.group.WORLD
    return group._get_sequence_number_for_group() if group else 0
