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


def _pairs_on_the_host(comparison: Comparison) -> int:
    """On a GPU, starting a pair takes longer than timing it, so later ones start together where they fit."""
    head = comparison.head
    if not comparison.pairs or head.device.get("type") != "cuda" or comparison.alternation != "steps":
        return 1
    if lengths.seeks_a_period(comparison) or head.conditions.get("other_gpu_processes"):
        return 1
    limits = (
        workers_on_the_host(comparison.pairs[0].head.host_bytes) / 2,
        len(cores()) / (_CORES_A_PAIR * (head.workload.get("ranks", 1) if head.script else 1)),
        _MOST_PAIRS,
    )
    return max(int(min(limits)), 1)


def _card_bytes(comparison: Comparison) -> tuple[int, int]:
    """What may be used, and what a pair takes of that in training."""
    base, head = comparison.base, comparison.head
    a_pair = base.memory["reserved"] + head.memory["reserved"] + 2 * CONTEXT_BYTES
    return int(USABLE_MEMORY * head.device["bytes"]), a_pair


def pairs_at_once(comparison: Comparison) -> int:
    """How many later pairs can be warm together."""
    most = _pairs_on_the_host(comparison)
    if most == 1:
        return 1
    usable, a_pair = _card_bytes(comparison)
    return max(min(usable // a_pair, most), 1)


def pairs_in_waiting(comparison: Comparison, warm: int) -> int:
    """How many more can be set up beside those. Until its first step, a worker needs less of the card."""
    most = _pairs_on_the_host(comparison) - warm
    if most <= 0:
        return 0
    base, head = comparison.pairs[0].base.set_up_bytes, comparison.pairs[0].head.set_up_bytes
    if base is None or head is None:
        return 0
    usable, a_pair = _card_bytes(comparison)
    return max(min((usable - warm * a_pair) // (base + head + 2 * CONTEXT_BYTES), most), 0)
