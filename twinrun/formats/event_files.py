"""TensorBoard's event files. TensorBoard's own loader decodes every record; this skips the unwanted tags."""

import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import google_crc32c

from twinrun.errors import InputError

_MIB = 2**20
RECORD_LIMIT = 256 * _MIB
HEADER = struct.Struct("<QI")
"""A record's length and that length's checksum. The data and its own checksum follow."""

_CHECKSUM = struct.Struct("<I")
# After an event's wall time and step come the lengths of its summary and of the first value, and that
# value's tag. Two events that agree in these bytes both hold that tag alone, or neither does.
_SIGNATURE = re.compile(rb"\x09.{8}(?:\x10[\x80-\xff]*+.)?+\x2a([\0-\x7f]\x0a.\x0a.[ -~]*+)", re.DOTALL)


def recognises(head: bytes) -> bool:
    return len(head) >= HEADER.size and HEADER.unpack_from(head)[1] == _checksum(head[:8])


class EventFile:
    def __init__(self, path: Path, stream: BinaryIO) -> None:
        self._path, self._stream = path, stream
        self.is_cut_off = False
        """Whether `read` dropped a last record that was not whole."""

    def read(self, take: Callable[[Any, int], bool]) -> None:
        """Call `take` with each summary value and its step. It returns whether it wants more of that tag."""
        from tensorboard.compat.proto.event_pb2 import Event

        unwanted: set[bytes] = set()
        for data, signature in self._records(unwanted):
            try:
                event = Event.FromString(data)
            except Exception as error:  # protobuf raises its own error and Python's, by backend.
                raise InputError(f"{self._path} is no TensorBoard event file: {error}") from None
            values = event.summary.value
            for value in values:
                wants_more = take(value, event.step)
                if not wants_more and signature and len(values) == 1 and value.tag.encode() in signature:
                    unwanted.add(signature)

    def _records(self, unwanted: set[bytes]) -> Iterator[tuple[bytes, bytes | None]]:
        """Yield each record's data, checked against its CRC, and its signature, unless that is `unwanted`."""
        unpack_header, match_signature = HEADER.unpack_from, _SIGNATURE.match
        buffer, needed, stream = b"", 0, self._stream
        while more := stream.read(max(_MIB, needed)):
            buffer += more
            place, size, needed = 0, len(buffer), 0
            while (start := place + 12) <= size:
                length, length_checksum = unpack_header(buffer, place)
                end = start + length
                if end + 4 > size:
                    if length_checksum != _checksum(buffer[place : place + 8]):
                        raise self._checksum_error()
                    if length > RECORD_LIMIT:
                        raise InputError(
                            f"{self._path} has a record over the limit of {RECORD_LIMIT // _MIB} MiB."
                        )
                    needed = length
                    break
                found = match_signature(buffer, start, end)
                signature = found[1] if found else None
                if signature not in unwanted:
                    data = buffer[start:end]
                    if _CHECKSUM.unpack_from(buffer, end)[0] != _checksum(data):
                        # A crash can leave zeros where the last writes should be.
                        if (buffer[end + 4 :] + stream.read(_MIB)).strip(b"\0"):
                            raise self._checksum_error()
                        self.is_cut_off = True
                        return
                    yield data, signature
                place = end + 4
            buffer = buffer[place:]
        self.is_cut_off = bool(buffer)

    def _checksum_error(self) -> InputError:
        return InputError(f"{self._path} is damaged: a record fails its checksum. Copy the file again.")


def _checksum(data: bytes) -> int:
    """Return the masked CRC-32C of the TFRecord format."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
