"""TensorBoard's event files. Only the records of wanted tags are decoded."""

import json
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import google_crc32c

from twinrun.analysis.readers import names
from twinrun.analysis.readers.files import MIB, LogFile
from twinrun.analysis.readers.log import Log, Recorder, as_settings
from twinrun.errors import InputError

FORMAT = "TensorBoard"
RECORD_LIMIT = 256 * MIB
HEADER = struct.Struct("<QI")
"""A record's length and that length's checksum. The data and its own checksum follow."""

_CHECKSUM = struct.Struct("<I")
# After an event's wall time and step come the lengths of its summary and of the first value, and that
# value's tag. Two events that agree in these bytes both hold that tag alone, or neither does.
_SIGNATURE = re.compile(rb"\x09.{8}(?:\x10[\x80-\xff]*+.)?+\x2a([\0-\x7f]\x0a.\x0a.[ -~]*+)", re.DOTALL)
_SAMPLES_TWIN = " vs samples"
_TEXT = "/text_summary"
_CUT_OFF = "The last record is cut off, and was dropped."


def recognises(head: bytes) -> bool:
    return len(head) >= HEADER.size and HEADER.unpack_from(head)[1] == _checksum(head[:8])


def find(folder: Path) -> dict[Path, list[Path]]:
    """The event files below a folder. Those that share a folder are one run's attempts, oldest first."""
    runs: dict[Path, list[Path]] = {}
    for path in sorted(folder.rglob("*tfevents*")):
        if path.is_file() and not path.name.startswith(".") and not path.name.endswith(".profile-empty"):
            runs.setdefault(path.parent, []).append(path)
    return runs


def read(files: Sequence[LogFile], metric: str | None) -> Log:
    from tensorboard.compat.proto.event_pb2 import Event

    summaries = _Summaries(metric)
    unwanted: set[bytes] = set()
    for file in files:
        for data, signature in _records(file, unwanted):
            try:
                event = Event.FromString(data)
            except Exception as error:  # protobuf raises its own error and Python's, by backend.
                raise InputError(f"{file.path} is no TensorBoard event file: {error}") from None
            values = event.summary.value
            for value in values:
                of_use = summaries.add(value, event.step)
                if not of_use and signature and len(values) == 1 and value.tag.encode() in signature:
                    unwanted.add(signature)
    log = summaries.log()
    log.warnings += [f"{file.path.name}: {text}" for file in files for text in sorted(file.warnings)]
    return log


class _Summaries:
    def __init__(self, metric: str | None) -> None:
        self._metric = metric
        self._recorder, self._samples = Recorder(), Recorder()
        self._wanted: dict[str, bool] = {}
        self._last_steps: dict[str, int] = {}
        self._settings: dict[str, str] = {}

    def add(self, value: Any, step: int) -> bool:
        """Whether later values of this tag are of use."""
        tag = value.tag
        if tag.endswith(_TEXT):
            self._add_text(
                tag.removesuffix(_TEXT), b"".join(value.tensor.string_val).decode(errors="replace")
            )
            return True
        # Megatron follows each scalar with a twin whose "step" is the count of samples.
        if tag.endswith(_SAMPLES_TWIN) and tag != self._metric:
            twin = tag.removesuffix(_SAMPLES_TWIN)
            if twin in self._last_steps:
                self._samples.add(twin, self._last_steps[twin], step, self._recorder.count - 1)
            return names.is_wanted(twin, self._metric) and not names.is_companion(twin)
        number = value.simple_value if value.HasField("simple_value") else _scalar(value.tensor)
        if number is None:
            return False
        if tag not in self._wanted:
            self._wanted[tag] = names.is_wanted(tag, self._metric)
        if self._wanted[tag]:
            self._recorder.add(tag, step, number)
            self._last_steps[tag] = step
        return self._wanted[tag]

    def _add_text(self, name: str, text: str) -> None:
        """Megatron writes one text an argument; Hugging Face writes two JSON objects."""
        if name not in ("args", "model_config"):
            if name.isidentifier():
                self._settings[name] = text
            return
        try:
            self._settings |= as_settings(dict(json.loads(text)))
        except (ValueError, TypeError, RecursionError):
            self._settings[name] = text

    def log(self) -> Log:
        series = self._recorder.series()
        chosen = next(iter(names.candidates(list(series), self._metric)), "")
        samples = self._samples.series().get(chosen)
        # Any text can be logged, so take it for arguments only when it looks like a framework's.
        settings = self._settings if self._settings.keys() & {"seed", "hidden_size"} else {}
        warnings = []
        planned = settings.get("train_iters", "")
        if chosen and planned.isdecimal() and series[chosen].steps.max() < 0.9 * float(planned):
            warnings.append(
                f"It ends at step {series[chosen].steps.max():.15g} of {planned}. "
                "If Megatron stopped on a NaN, only its standard output shows that."
            )
        return Log(
            format=FORMAT,
            series=series,
            beside={"samples": samples} if samples else {},
            metrics=list(self._wanted),
            settings=settings,
            warnings=warnings,
        )


def _scalar(tensor: Any) -> float | None:
    """TensorFlow 2, and PyTorch with `new_style`, store a scalar as a tensor without dimensions."""
    if tensor.tensor_shape.dim:
        return None
    if listed := tensor.float_val or tensor.double_val:
        return float(listed[0])
    layout = {(1, 4): "<f", (2, 8): "<d"}.get((tensor.dtype, len(tensor.tensor_content)))
    return struct.unpack(layout, tensor.tensor_content)[0] if layout else None


def _records(file: LogFile, unwanted: set[bytes]) -> Iterator[tuple[bytes, bytes | None]]:
    """The data and signature of each record whose signature is not `unwanted`, checked against its CRC."""
    unpack_header, match_signature = HEADER.unpack_from, _SIGNATURE.match
    buffer, needed = b"", 0
    with file.binary() as stream:
        while more := stream.read(max(MIB, needed)):
            buffer += more
            place, size, needed = 0, len(buffer), 0
            while (start := place + 12) <= size:
                length, length_checksum = unpack_header(buffer, place)
                end = start + length
                if end + 4 > size:
                    if length_checksum != _checksum(buffer[place : place + 8]):
                        raise _damaged(file)
                    if length > RECORD_LIMIT:
                        raise InputError(
                            f"{file.path} has a record over the limit of {RECORD_LIMIT // MIB} MiB."
                        )
                    needed = length
                    break
                found = match_signature(buffer, start, end)
                signature = found[1] if found else None
                if signature not in unwanted:
                    data = buffer[start:end]
                    if _CHECKSUM.unpack_from(buffer, end)[0] != _checksum(data):
                        # A crash can leave zeros where the last writes should be.
                        if (buffer[end + 4 :] + stream.read(MIB)).strip(b"\0"):
                            raise _damaged(file)
                        file.warnings.add(_CUT_OFF)
                        return
                    yield data, signature
                place = end + 4
            buffer = buffer[place:]
    if buffer:
        file.warnings.add(_CUT_OFF)


def _damaged(file: LogFile) -> InputError:
    return InputError(f"{file.path} is damaged: a record fails its checksum. Copy the file again.")


def _checksum(data: bytes) -> int:
    """The masked CRC-32C of the TFRecord format."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
