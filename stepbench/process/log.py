"""The end of what a worker has printed."""

import fcntl
import itertools
import mmap
import os
import tempfile
import threading

from rich.text import Text

KEPT_BYTES = 1 << 22
_TRIM_SECONDS = 0.1
_BLOCK_BYTES = 512


def plain(line: str) -> str:
    """Without the colours and cursor movements that were meant for a terminal."""
    return Text.from_ansi(line).plain.rstrip()


class Log:
    """A file and no pipe, so that printing wakes nobody during a timed step."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `close`)
        # Its writers then go on from wherever it has been cut back to.
        fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_APPEND)
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._trimmer = threading.Thread(target=self._keep_short, daemon=True)
        self._trimmer.start()

    def fileno(self) -> int:
        return self._file.fileno()

    def _keep_short(self) -> None:
        while not self._closing.wait(_TRIM_SECONDS):
            with self._lock:
                status = os.fstat(self.fileno())
                if min(status.st_size, status.st_blocks * _BLOCK_BYTES) > 4 * KEPT_BYTES:
                    self._free_the_first(status.st_size - KEPT_BYTES)

    def _free_the_first(self, count: int) -> None:
        """By a hole. Cutting the file short would lose what is being written, which may be last words."""
        try:
            with mmap.mmap(self.fileno(), count - count % mmap.PAGESIZE) as old:
                old.madvise(mmap.MADV_REMOVE)
        except OSError:  # a file system without holes
            os.ftruncate(self.fileno(), 0)

    def clear(self) -> None:
        with self._lock:
            os.ftruncate(self.fileno(), 0)

    def tail(self, limit: int = 4000) -> str:
        with self._lock:
            last = os.pread(self.fileno(), limit, max(0, os.fstat(self.fileno()).st_size - limit))
        return last.lstrip(b"\0").decode(errors="replace")

    def last_lines(self, count: int, width: int = 200) -> list[str]:
        backwards = map(plain, reversed(self.tail(1 << 16).splitlines()))
        lines = [line[:width] for line in itertools.islice(filter(None, backwards), count)]
        return lines[::-1]

    def close(self) -> None:
        self._closing.set()
        self._trimmer.join()
        self._file.close()
