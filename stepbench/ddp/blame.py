"""Works out which rank ended a run. When one fails the others soon do, and their errors would mislead."""

from collections.abc import Sequence
from dataclasses import dataclass

# A failure of an earlier kind brings on those of later kinds in the other ranks.
_CAUSES_FIRST = ("interrupted", "killed", "crash", "memory", "input", "skip", "error")


@dataclass(frozen=True)
class Answer:
    """How a rank stands at the end."""

    kind: str
    """done; running; stalled; interrupted; or the kind of its worker's `WorkerError`."""
    message: str = ""
    details: str = ""
    doing: str = "starting"
    idle: bool = False
    """Resting until another rank's turn is over."""
    silent: bool = False
    """The worker has stopped reporting its progress."""
    collectives: int = 0


def _named(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    return "ranks " + ", ".join(map(str, ranks))


def _failure(heard: dict[int, Answer]) -> Answer | None:
    failures = [answer for answer in heard.values() if answer.kind in _CAUSES_FIRST]
    if not failures:
        return None
    first = min(failures, key=lambda answer: _CAUSES_FIRST.index(answer.kind))
    ranks = [rank for rank, answer in heard.items() if answer.message == first.message]
    if first.kind in ("input", "skip") and len(ranks) == len(heard):
        return first
    return Answer(first.kind, f"{_named(ranks)}, {first.doing}: {first.message}", first.details)


def _hung_ranks(heard: dict[int, Answer]) -> list[int]:
    """Those that have stopped reporting, or else those that have entered the fewest collectives."""
    unfinished = {rank: answer for rank, answer in heard.items() if answer.kind != "done"}
    busy = {rank: answer for rank, answer in unfinished.items() if answer.silent or not answer.idle}
    suspects = busy or heard
    silent = [rank for rank, answer in suspects.items() if answer.silent]
    if silent:
        return silent
    fewest = min(answer.collectives for answer in suspects.values())
    return [rank for rank, answer in suspects.items() if answer.collectives == fewest]


def _hang(heard: dict[int, Answer]) -> Answer | None:
    stalled = [answer for answer in heard.values() if answer.kind == "stalled"]
    if not stalled:
        return None
    ranks = _hung_ranks(heard)
    first = heard[ranks[0]]
    return Answer("stalled", f"{_named(ranks)} hung {first.doing}: {stalled[0].message}", first.details)


def blame(answers: Sequence[Answer | None]) -> Answer | None:
    """The cause, with a message that names the rank, or None if all are done. None is a rank that is gone."""
    gone = [rank for rank, answer in enumerate(answers) if answer is None]
    if gone:
        return Answer("crash", f"{_named(gone)} died or cannot be reached")
    heard = {rank: answer for rank, answer in enumerate(answers) if answer}
    return _failure(heard) or _hang(heard)
