"""Carry what ranks print into their attempt's log, so that no secret in it ever reaches the disk."""

import os
import select
import tempfile
import threading
from pathlib import Path

from twinrun.secrets import redactor

_POLL_SECONDS = 0.05
_LONGEST_LINE = 1 << 20


class RankOutput:
    """Ranks write to `pipe`. Call `close` once they have ended."""

    def __init__(self, log: Path) -> None:
        self._log, self._hide = log, redactor()
        self._scratch = tempfile.TemporaryDirectory(prefix="twinrun-")
        self.pipe = Path(self._scratch.name, "output")
        os.mkfifo(self.pipe)
        # For writing too, so that the pipe does not end whenever no rank has it open.
        self._reader = os.open(self.pipe, os.O_RDWR | os.O_NONBLOCK)
        self._closing = threading.Event()
        self._error: OSError | None = None
        self._copier = threading.Thread(target=self._copy, daemon=True)
        self._copier.start()

    def check(self) -> None:
        """Raise what kept the log from being written, such as a full disk."""
        if self._error:
            raise OSError(self._error.errno, self._error.strerror, str(self._log))

    def close(self) -> None:
        self._closing.set()
        self._copier.join()
        self._scratch.cleanup()

    def _copy(self) -> None:
        unfinished, is_last = b"", False
        while not is_last:
            # One more read takes all that a pipe holds, and a stray child that prints on is not waited for.
            is_last = self._closing.is_set()
            if select.select([self._reader], [], [], 0 if is_last else _POLL_SECONDS)[0]:
                unfinished += os.read(self._reader, _LONGEST_LINE)
            # Whole lines only, since a secret may come in two writes.
            end = max(unfinished.rfind(b"\n"), unfinished.rfind(b"\r")) + 1
            end = len(unfinished) if is_last or len(unfinished) - end > _LONGEST_LINE else end
            if end:
                self._append(unfinished[:end])
                unfinished = unfinished[end:]
        os.close(self._reader)

    def _append(self, printed: bytes) -> None:
        lines = (self._hide(line.decode(errors="replace")) for line in printed.splitlines(keepends=True))
        try:
            with self._log.open("a", encoding="utf-8") as log:
                log.write("".join(lines))
        except OSError as error:
            self._error = error
