"""Under the user's torchrun, each process supervises one rank and hears of the others through the store."""

import contextlib
import dataclasses
import datetime
import json
import os
import signal
import time
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from stepbench.ddp import link
from stepbench.ddp.blame import Answer
from stepbench.ddp.job import Job
from stepbench.ddp.launch import Age, Ranks
from stepbench.ddp.supervisor import Say, Supervisor

_ROLL_CALL_SECONDS = 10


class _Peers:
    """The processes of the other ranks."""

    def __init__(self, job: Job) -> None:
        self._job = job
        patience = datetime.timedelta(seconds=max(job.timeout, 60))
        store, self._rank, self._world = next(dist.rendezvous("env://", timeout=patience))
        # torchrun keeps its store when it restarts the ranks.
        prefix = f"stepbench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self.store = dist.PrefixStore(prefix, store)
        self.meeting = link.Meeting(
            os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), self._world, prefix
        )
        self._neighbour_silence = Age()
        self._stall: str | None = None

    def in_trouble(self) -> bool:
        """Call it often, as it is also this rank's sign of life."""
        self.store.add(f"pulse/{self._rank}", 1)
        self._stall = self._neighbour_overdue()
        return bool(self._stall) or self.store.check(["alarm"])

    def _neighbour_overdue(self) -> str | None:
        """Each watches the next, so that a node that drops out is noticed too."""
        neighbour = (self._rank + 1) % self._world
        pulses = self.store.add(f"pulse/{neighbour}", 0)
        limit = self._job.setup_timeout
        if pulses:
            limit = max(self._job.timeout, _ROLL_CALL_SECONDS)
        if self._neighbour_silence(pulses) > limit and not self.store.check([f"answer/{neighbour}"]):
            return f"rank {neighbour} gave no sign of life for {limit:g} s"
        return None

    def roll_call(self, answer: Answer) -> list[Answer | None]:
        everyone = range(self._world)
        if self._stall and answer.kind == "running":
            answer = dataclasses.replace(answer, kind="stalled", message=self._stall)
        self.store.set(f"answer/{self._rank}", json.dumps(dataclasses.asdict(answer)))
        if answer.kind != "done":
            self.store.set("alarm", "")
        # A rank may be slow to start or to finish, but none is slow to answer an alarm that it has heard.
        started = self.store.check([f"pulse/{rank}" for rank in everyone])
        prompt = answer.kind == "interrupted" or (started and answer.kind != "done")
        patience: float = _ROLL_CALL_SECONDS
        if not prompt:
            patience += self._job.timeout
        self._await("answer", everyone, patience)
        found = [link.read(self.store, f"answer/{rank}") for rank in everyone]
        # The store goes with the first node, which must therefore stay until all have read it.
        with contextlib.suppress(dist.DistError):
            self.store.set(f"read/{self._rank}", "")
            self._await("read", [rank for rank, fields in enumerate(found) if fields], 2)
        return [fields and Answer(**fields) for fields in found]

    def _await(self, what: str, ranks: Iterable[int], seconds: float) -> None:
        keys = [f"{what}/{rank}" for rank in ranks]
        deadline = time.monotonic() + seconds
        while not self.store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.05)


def supervise(job: Job, say: Say) -> tuple[dict[str, Any], list[int]]:
    """The fields of the result, and the ranks that are left to report it."""
    rank = int(os.environ["RANK"])
    local_rank = int(os.environ["LOCAL_RANK"])
    # When a supervisor dies torchrun terminates the others, which should first find out which it was.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        peers = _Peers(job)
        with contextlib.closing(Ranks({rank: job.side_of(rank, local_rank)}, peers.store)) as ranks:
            supervisor = Supervisor(job, ranks, peers.meeting, say)
            try:
                (answer,) = supervisor.watch(peers.in_trouble)
            except KeyboardInterrupt:
                answer = Answer("interrupted", "interrupted", doing=ranks.each[rank].state["doing"])
            # torchrun ends the others once one exits with an error, and there is still a record to save.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            answers = peers.roll_call(answer)
    except dist.DistError as error:
        reason = "the node of rank 0, which has torchrun's store, died or cannot be reached"
        return {"status": "error", "reason": reason, "details": str(error)}, [rank - local_rank]
    return supervisor.outcome(answers), [rank for rank, answer in enumerate(answers) if answer]
