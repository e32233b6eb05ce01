"""TensorBoard's event files, alone or in a folder."""

import json
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from twinrun.analysis.readers import names
from twinrun.analysis.readers.files import LogFile
from twinrun.analysis.readers.log import Log, SeriesBuilder, as_settings
from twinrun.analysis.readers.log_format import LogFormat
from twinrun.formats import event_files

NAME = "TensorBoard"
_SAMPLES_TWIN = " vs samples"
_TEXT = "/text_summary"
_CUT_OFF = "The last record is cut off, and was dropped."


def _find(folder: Path) -> dict[Path, list[Path]]:
    """Find the event files below a folder. Those in one folder are a run's attempts, oldest first."""
    runs: dict[Path, list[Path]] = {}
    for path in sorted(folder.rglob("*tfevents*")):
        if path.is_file() and not path.name.startswith(".") and not path.name.endswith(".profile-empty"):
            runs.setdefault(path.parent, []).append(path)
    return runs


def read(files: Sequence[LogFile], metric: str | None) -> Log:
    summaries = _Summaries(metric)
    for file in files:
        with file.binary() as stream:
            events = event_files.EventFile(file.path, stream)
            events.read(summaries.add)
        if events.is_cut_off:
            file.warnings.add(_CUT_OFF)
    log = summaries.log()
    log.warnings += [f"{file.path.name}: {text}" for file in files for text in sorted(file.warnings)]
    return log


class _Summaries:
    def __init__(self, metric: str | None) -> None:
        self._metric = metric
        self._recorder, self._samples = SeriesBuilder(), SeriesBuilder()
        self._wanted: dict[str, bool] = {}
        self._last_steps: dict[str, int] = {}
        self._settings: dict[str, str] = {}

    def add(self, value: Any, step: int) -> bool:
        """Record a value, and return whether later values of its tag are of use."""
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
        """Record settings. Megatron writes one text for each, and Hugging Face two JSON objects."""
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
            format=NAME,
            series=series,
            companions={"samples": samples} if samples else {},
            metrics=list(self._wanted),
            settings=settings,
            warnings=warnings,
        )


def _scalar(tensor: Any) -> float | None:
    """Unpack a scalar that is stored as a tensor, as by TensorFlow 2 and by PyTorch with `new_style`."""
    if tensor.tensor_shape.dim:
        return None
    if listed := tensor.float_val or tensor.double_val:
        return float(listed[0])
    layout = {(1, 4): "<f", (2, 8): "<d"}.get((tensor.dtype, len(tensor.tensor_content)))
    return struct.unpack(layout, tensor.tensor_content)[0] if layout else None


def _read_file(file: LogFile, metric: str | None, _run: str | None) -> list[Log] | None:
    is_events = event_files.recognises(file.head(event_files.HEADER.size))
    # A file of its own, whose warnings `read` reports under the file's name.
    return [read([LogFile(file.path)], metric)] if is_events else None


def _read_folder(folder: Path, name: str, metric: str | None) -> list[Log] | None:
    if not (found := _find(folder)):
        return None
    logs, without_scalars = [], []
    for place, paths in found.items():
        log = read([LogFile(path) for path in paths], metric)
        log.name = name if len(found) == 1 else str(name / place.relative_to(folder))
        # A folder with one event file is the same run as that file.
        log.location = str((paths[0] if len(paths) == 1 else place).resolve())
        if log.choices():
            logs.append(log)
        else:
            without_scalars.append(log.name)
    if logs and without_scalars:
        logs[0].warnings.append(f"Left out, for holding no scalars: {', '.join(without_scalars)}.")
    return logs


FORMAT = LogFormat("TensorBoard event files and folders", binary=_read_file, folder=_read_folder)
