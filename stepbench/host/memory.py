"""How much more of this machine's memory may be used."""

from pathlib import Path

import psutil

_CONTAINER = Path("/sys/fs/cgroup")


def available_bytes(cgroup: Path = _CONTAINER) -> int:
    """Within a container's limit, of which the machine's own figure knows nothing."""
    available = psutil.virtual_memory().available
    try:
        limit = int((cgroup / "memory.max").read_text())
        used = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # there is no limit
        return available
    # Cached files make way.
    return min(available, limit - int(used["anon"]) - int(used["shmem"]))
