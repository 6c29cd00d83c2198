"""What a data-parallel run was asked to do, and the checks that need no rank to be running."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stepbench.core.side import Side
from stepbench.errors import BadInput

# The options that may differ by rank. A benchmark names its micro-batch either way.
MICRO_BATCH = ("micro_batch", "batch_size")
ACCUM = "accum"
LAST_MICRO_BATCH = "last_micro_batch"
COUNTS = (*MICRO_BATCH, ACCUM, LAST_MICRO_BATCH)
PER_RANK = (*COUNTS, "kernels")


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The same on every node."""

    steps: int = 30
    warmup: int = 5
    backend: str | None = None
    share_gpu: bool = False
    bf16_gradients: bool = False
    balance: str | None = None
    global_batch: int | None = None
    short_last: bool = False
    simulated_speeds: list[float] | None = None

    def slowdown(self, rank: int) -> float:
        speeds = self.simulated_speeds
        if not speeds:
            return 1
        return max(speeds) / speeds[rank]


@dataclass(frozen=True, kw_only=True)
class Job:
    """One node's part."""

    side: Side
    """Its options still hold the lists."""
    devices: list[str]
    settings: RunSettings
    timeout: float = 60
    setup_timeout: float = 600

    def side_of(self, rank: int, local_rank: int) -> Side:
        options = options_of(self.side.options, rank)
        return dataclasses.replace(self.side, device=self.devices[local_rank], options=options)


def options_of(options: Mapping[str, str], rank: int) -> dict[str, str]:
    own = dict(options)
    for name in PER_RANK:
        if "," in options.get(name, ""):
            own[name] = options[name].split(",")[rank].strip()
    return own


def check_lists(options: Mapping[str, str], settings: RunSettings, world: int) -> None:
    for name in PER_RANK:
        values = options.get(name, "1").split(",")
        if len(values) not in (1, world):
            raise BadInput(
                f"-u {name}={options[name]}: {len(values)} values for {world} rank(s); "
                "give one value, or one for each rank"
            )
        if name in COUNTS and not all(value.strip().isdecimal() and int(value) > 0 for value in values):
            raise BadInput(f"-u {name}={options[name]}: expected whole numbers of at least 1")
    if settings.simulated_speeds and len(settings.simulated_speeds) != world:
        raise BadInput(f"--simulate-speeds: {len(settings.simulated_speeds)} values for {world} rank(s)")
    if settings.global_batch is not None and settings.balance is None:
        raise BadInput("--global-batch needs --balance auto or --balance equal to split it")
    if settings.short_last and settings.balance is None:
        raise BadInput(
            "--short-last needs --balance auto or --balance equal; -u last_micro_batch sets it by hand"
        )
    if settings.global_batch is not None and settings.global_batch < world:
        raise BadInput(f"--global-batch {settings.global_batch}: each of the {world} ranks needs a sample")


def choose_cards(ranks: int, chosen: Sequence[int] | None, cards: int) -> list[str]:
    """The device of each of this node's ranks, where torch sees `cards` of them."""
    if chosen is None:
        if ranks > cards:
            raise BadInput(
                f"{ranks} ranks need {ranks} cards, and torch sees {cards}. Start fewer ranks, "
                "share one with --share-gpu, or pass --device cpu"
            )
        chosen = range(ranks)
    flag = f"--gpu {','.join(map(str, chosen))}"
    if len(chosen) != ranks:
        raise BadInput(f"{flag}: {len(chosen)} card(s) for {ranks} rank(s); give one for each rank")
    if max(chosen) >= cards:
        raise BadInput(f"{flag}: torch sees {cards} card(s) here, numbered from 0")
    return [f"cuda:{index}" for index in chosen]
