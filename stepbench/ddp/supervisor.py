"""Runs a job's ranks, holds them to its time limits, and ends them all when one fails."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from stepbench.core.side import Side
from stepbench.ddp import link
from stepbench.ddp.blame import Answer, blame
from stepbench.ddp.job import Job
from stepbench.ddp.joining import loopback
from stepbench.ddp.launch import Launched, Ranks

Say = Callable[[str], None]

_POLL_SECONDS = 0.25


class Supervisor:
    def __init__(self, job: Job, ranks: Ranks, meeting: link.Meeting, say: Say) -> None:
        self._job = job
        self._ranks = ranks
        self._say = say
        self._said: set[str] = set()
        self._first = next(iter(ranks.each.values()))
        ranks.send("stepbench.ddp.rank:run", meeting=meeting, settings=dataclasses.asdict(job.settings))

    def watch(self, told_to_stop: Callable[[], bool] = lambda: False) -> list[Answer]:
        """Until all its ranks are done, or something is wrong."""
        each = self._ranks.each.values()
        while True:
            finished = self._ranks.wait(_POLL_SECONDS)
            stopping = self._ranks.failed or told_to_stop()
            if stopping:
                self._ranks.settle()
            self._ranks.refresh()
            self._announce_phase()
            if finished or stopping or any(map(self._stall, each)):
                return [launched.answer(self._stall(launched)) for launched in each]

    def _announce_phase(self) -> None:
        phase = self._first.state["doing"]
        if phase.startswith("in step"):
            phase = "running together"
        if phase not in self._said:
            self._said.add(phase)
            self._say(phase)

    def _stall(self, launched: Launched) -> str | None:
        if launched.call.done():
            return None
        waited = launched.in_task.seconds
        if launched.state["idle"]:  # a rank that rests need only show that it lives
            waited = launched.silence.seconds
        limit, flag = self._job.timeout, "--timeout"
        if launched.state["slow"]:
            limit, flag = self._job.setup_timeout, "--setup-timeout"
        if waited > limit:
            return f"no progress for {limit:g} s (see {flag})"
        return None

    def outcome(self, answers: Sequence[Answer | None]) -> dict[str, Any]:
        """The fields of the result, given the answers of all nodes' ranks."""
        cause = blame(answers)
        if cause:
            status = "skipped" if cause.kind == "skip" else "error"
            return {"status": status, "reason": cause.message, "details": cause.details}
        return self._first.call.result()


def _side(job: Job, rank: int, meeting: link.Meeting) -> Side:
    """With the variables that torchrun would set, which a user's step may read."""
    variables = {name: value for name, value in loopback().items() if name not in os.environ}
    variables |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
    variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(meeting.world))
    variables |= {"MASTER_ADDR": meeting.host, "MASTER_PORT": str(meeting.port)}
    side = job.side_of(rank, rank)
    return dataclasses.replace(side, environment={**side.environment, **variables})


def supervise(job: Job, say: Say) -> dict[str, Any]:
    """The fields of the result, for a job whose ranks are all on this machine."""
    with link.hosting(len(job.devices)) as meeting:
        sides = {rank: _side(job, rank, meeting) for rank in range(meeting.world)}
        with closing(Ranks(sides, meeting.connect())) as ranks:
            supervisor = Supervisor(job, ranks, meeting, say)
            return supervisor.outcome(supervisor.watch())
