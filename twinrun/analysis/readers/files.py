"""Opens a log, gzipped or not, within the limits on size."""

import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from twinrun.errors import InputError

MIB = 2**20
LINE_LIMIT = 16 * MIB
DECOMPRESSED_LIMIT = 2048 * MIB
DOCUMENT_LIMIT = 128 * MIB
"""For a JSON document or a page, which is held in memory whole."""
CUT_OFF = "The last line is cut off, and was dropped."

_BLOCK = MIB
_GZIP_SAMPLE_BYTES = 64 * MIB


class DamagedJSONError(InputError):
    """The text begins like a JSON document, and is none."""


@dataclass
class LogFile:
    path: Path
    warnings: set[str] = field(default_factory=set)
    """What went wrong below the level of any format."""

    @contextlib.contextmanager
    def binary(self) -> Iterator[BinaryIO]:
        with self.path.open("rb") as file:
            gzipped = file.peek(2)[:2] == b"\x1f\x8b"
            yield io.BufferedReader(_Gunzipped(self, file)) if gzipped else file

    def size(self) -> int:
        return self.path.stat().st_size

    def refuse_oversized_archive(self) -> None:
        """Find out before any parsing, which is far slower than decompressing."""
        with self.binary() as file:
            if isinstance(getattr(file, "raw", None), _Gunzipped):
                for _ in range(_GZIP_SAMPLE_BYTES // _BLOCK + 1):
                    file.read(_BLOCK)

    def head(self, size: int) -> bytes:
        with self.binary() as file:
            return file.read(size)

    def blocks(self) -> Iterator[str]:
        """Yield the text in blocks of whole lines. Only the file's last line can lack its newline."""
        with self._text() as text:
            while block := text.read(_BLOCK):
                begun = len(block) - block.rfind("\n") - 1
                rest = text.readline(LINE_LIMIT + 1 - begun)
                if begun + len(rest) > LINE_LIMIT and not rest.endswith("\n"):
                    raise InputError(
                        f"{self.path} has a line longer than the limit of {LINE_LIMIT // MIB} MiB. "
                        "If it is a training log, remove that line."
                    )
                yield _plain_spaces(block + rest)

    def start(self) -> str:
        """Return enough of the text to tell most formats."""
        with self._text() as text:
            return _plain_spaces(text.read(_BLOCK))

    def document(self) -> str:
        """Return all of the text."""
        with self._text() as text:
            content = text.read(DOCUMENT_LIMIT + 1) if self.size() <= DOCUMENT_LIMIT else None
        if content is None or len(content) > DOCUMENT_LIMIT:
            raise InputError(
                f"{self.path} is larger than the limit of {DOCUMENT_LIMIT // MIB} MiB for one document. "
                "Save the step and the metrics as a table or as JSON lines, which can have any size."
            )
        return _plain_spaces(content)

    def json(self, unwrap: Callable[[str], str] = str) -> Any:
        try:
            return json.loads(unwrap(self.document()))
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            raise DamagedJSONError(
                f"{self.path} begins like JSON, but is damaged or cut off: {error}."
            ) from None

    @contextlib.contextmanager
    def _text(self) -> Iterator[io.TextIOWrapper]:
        with self.binary() as file, io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace") as text:
            yield text


@dataclass(kw_only=True)
class Part(LogFile):
    """Text that was taken out of a file, such as the output of a notebook's cell."""

    text: str
    title: str
    """Says where in the file it stands, as `cell 12` does."""

    @contextlib.contextmanager
    def binary(self) -> Iterator[BinaryIO]:
        yield io.BytesIO(self.text.encode(errors="replace"))

    def size(self) -> int:
        return len(self.text)


def _plain_spaces(text: str) -> str:
    """Replace the no-break spaces that a log gets when it is pasted from a web page or a chat."""
    return text.replace("\xa0", " ")


class _Gunzipped(io.RawIOBase):
    """Ends where a truncated archive does, and refuses one that is on course to pass the limit."""

    def __init__(self, owner: LogFile, compressed: BinaryIO) -> None:
        self._owner, self._compressed = owner, compressed
        self._size = owner.path.stat().st_size
        self._archive = gzip.GzipFile(fileobj=compressed)
        self._produced = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._archive.read1(len(buffer))
        except EOFError:
            self._owner.warnings.add("The gzip file is cut off; it was read as far as it goes.")
            return 0
        except (gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{self._owner.path} is a damaged gzip file ({error}).") from None
        self._produced += len(data)
        projected = self._produced * self._size / max(self._compressed.tell(), 1)
        if self._produced > _GZIP_SAMPLE_BYTES and projected > DECOMPRESSED_LIMIT:
            raise InputError(
                f"{self._owner.path} would decompress to more than the limit of "
                f"{DECOMPRESSED_LIMIT // MIB} MiB. If it is a training log, gunzip it first."
            )
        buffer[: len(data)] = data
        return len(data)
