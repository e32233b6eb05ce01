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
    """Ranks write to pipes from `new_pipe`. Call `close` once they have ended."""

    def __init__(self, log: Path) -> None:
        self._log, self._hide = log, redactor()
        self._scratch = tempfile.TemporaryDirectory(prefix="twinrun-")
        self._readers: list[int] = []
        self._closing = threading.Event()
        self._error: OSError | None = None
        self._copier = threading.Thread(target=self._copy, daemon=True)
        self._copier.start()

    def new_pipe(self) -> Path:
        """Make a pipe for one writer. In a shared one, a rank's digits could land in another's loss."""
        pipe = Path(self._scratch.name, str(len(self._readers)))
        os.mkfifo(pipe)
        # For writing too, so that the pipe does not end whenever no rank has it open.
        self._readers.append(os.open(pipe, os.O_RDWR | os.O_NONBLOCK))
        return pipe

    def check(self) -> None:
        """Raise what kept the log from being written, such as a full disk."""
        if self._error:
            raise OSError(self._error.errno, self._error.strerror, str(self._log))

    def close(self) -> None:
        self._closing.set()
        self._copier.join()
        self._scratch.cleanup()

    def _copy(self) -> None:
        unfinished: dict[int, bytes] = {}
        is_last = False
        while not is_last:
            # One more read takes all that a pipe holds, and a stray child that prints on is not waited for.
            is_last = self._closing.is_set()
            for reader in select.select(self._readers.copy(), [], [], 0 if is_last else _POLL_SECONDS)[0]:
                printed = unfinished.get(reader, b"") + os.read(reader, _LONGEST_LINE)
                # Whole lines only, since a secret may come in two writes.
                end = max(printed.rfind(b"\n"), printed.rfind(b"\r")) + 1
                end = len(printed) if len(printed) - end > _LONGEST_LINE else end
                self._append(printed[:end])
                unfinished[reader] = printed[end:]
        self._append(b"\n".join(filter(None, unfinished.values())))
        for reader in self._readers:
            os.close(reader)

    def _append(self, printed: bytes) -> None:
        if not printed:
            return
        lines = (self._hide(line.decode(errors="replace")) for line in printed.splitlines(keepends=True))
        try:
            with self._log.open("a", encoding="utf-8") as log:
                log.write("".join(lines))
        except OSError as error:
            self._error = error
