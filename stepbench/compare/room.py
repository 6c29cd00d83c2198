"""How many workers a machine has room for at once."""

from stepbench.compare import lengths
from stepbench.compare.comparison import Comparison
from stepbench.host.cpu import cores
from stepbench.host.memory import available_bytes

USABLE_MEMORY = 0.9
CONTEXT_BYTES = 1 << 30
"""What a process takes of a card beside its allocator's reserve."""
_MOST_PAIRS = 3
_CORES_A_PAIR = 4
_CORES_A_COMPILER = 4


def workers_on_the_host(bytes_each: int) -> float:
    return USABLE_MEMORY * available_bytes() / max(bytes_each, 1)


def compiles_at_once() -> int:
    return max(len(cores()) // _CORES_A_COMPILER, 1)


def pairs_at_once(comparison: Comparison) -> int:
    """On a GPU, starting a pair takes longer than timing it, so later ones start together where they fit."""
    base, head = comparison.base, comparison.head
    if not comparison.pairs or head.device.get("type") != "cuda" or comparison.alternation != "steps":
        return 1
    if lengths.seeks_a_period(comparison) or head.conditions.get("other_gpu_processes"):
        return 1
    card_bytes = base.memory["reserved"] + head.memory["reserved"] + 2 * CONTEXT_BYTES
    limits = (
        USABLE_MEMORY * head.device["bytes"] / card_bytes,
        workers_on_the_host(comparison.pairs[0].head.host_bytes) / 2,
        len(cores()) / (_CORES_A_PAIR * (head.workload.get("ranks", 1) if head.script else 1)),
        _MOST_PAIRS,
    )
    return max(int(min(limits)), 1)
