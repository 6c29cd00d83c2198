"""A rank's line to the others and to whoever started it, through a key-value store.

It needs no process group, so a step can be measured alone before there is one.
"""

import json
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from stepbench.ddp.joining import NEVER, collectives_entered

BEAT_SECONDS = 0.5
FIRST_STATE = {"task": 0, "doing": "starting", "slow": True, "idle": False, "collectives": 0}
_POLL_SECONDS = 0.03


class Meeting(NamedTuple):
    """Where the store of `world` ranks is."""

    host: str
    port: int
    world: int
    prefix: str = "stepbench"

    def connect(self) -> dist.Store:
        """A connection serves one call at a time, so each thread that may wait needs its own."""
        return dist.PrefixStore(self.prefix, dist.TCPStore(self.host, self.port, timeout=NEVER))


@contextmanager
def hosting(world: int) -> Iterator[Meeting]:
    """A store that only this machine can reach. The kernel chooses its port, so two runs cannot collide."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
        descriptor = listener.detach()
    server = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor)
    yield Meeting(host, server.port, world)


def read(store: dist.Store, key: str) -> Any:
    """None, without waiting, if nothing has been posted."""
    if not store.check([key]):
        return None
    return json.loads(store.get(key))


class Link:
    def __init__(self, meeting: Meeting, rank: int) -> None:
        self.meeting = meeting
        self.rank = rank
        self.world = meeting.world
        self.store = meeting.connect()
        self._gathers = 0
        self._posting = threading.Lock()
        self._state: dict[str, Any] = FIRST_STATE
        threading.Thread(target=self._beat, daemon=True).start()

    def begin(self, doing: str, *, slow: bool = False) -> None:
        """Restart the supervisor's clock. A `slow` task may compile, and gets the longer time limit."""
        self._state = {"task": self._state["task"] + 1, "doing": doing, "slow": slow, "idle": False}
        self._post()

    def _post(self) -> None:
        with self._posting:
            state = self._state | {"collectives": collectives_entered(), "beat": time.monotonic()}
            self.store.set(f"state/{self.rank}", json.dumps(state))

    def _beat(self) -> None:
        with suppress(dist.DistError):  # the store goes when the run ends
            while True:
                self._post()
                time.sleep(BEAT_SECONDS)

    def _await(self, keys: list[str]) -> None:
        """Has no time limit: the supervisor of the rank that it waits for holds that rank to one."""
        self._state = self._state | {"idle": True}
        while not self.store.check(keys):
            time.sleep(_POLL_SECONDS)
        self.begin(self._state["doing"], slow=self._state["slow"])

    def gather(self, value: object = None) -> list[Any]:
        """Every rank's JSON value, once all have given theirs."""
        self._gathers += 1
        keys = [f"gather/{self._gathers}/{rank}" for rank in range(self.world)]
        self.store.set(keys[self.rank], json.dumps(value))
        self._await(keys)
        return [json.loads(found) for found in self.store.multi_get(keys)]

    @contextmanager
    def turn(self, ranks: Sequence[int]) -> Iterator[None]:
        """Run the body while the others of `ranks` rest. Every rank must come here, each with its own set."""
        self.gather()
        earlier = [f"turn/{self._gathers}/{rank}" for rank in ranks if rank < self.rank]
        if earlier:
            self._await(earlier)
        yield
        self.store.set(f"turn/{self._gathers}/{self.rank}", "")
        self.gather()
