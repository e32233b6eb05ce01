"""The `trainer_state.json` of Hugging Face's Trainer, by itself or in the Trainer's output folder."""

from pathlib import Path
from typing import Any

from twinrun.analysis.readers.files import LogFile
from twinrun.analysis.readers.log import Log
from twinrun.analysis.readers.log_format import LogFormat
from twinrun.analysis.readers.tables import records
from twinrun.errors import InputError

_PROGRESS = ("global_step/max_steps", "iteration")
"""Where ms-swift writes `30/1000`."""
_STATE = "trainer_state.json"
_SETTINGS = ("train_batch_size", "max_steps", "num_train_epochs", "logging_steps")


def as_row(line: int, record: dict[str, Any]) -> records.Row:
    """Make a row of a record of Trainer's, or of a framework on top of it, such as ms-swift."""
    if "train_runtime" in record:
        # In the closing summary this is the mean of the whole run, and no point of its curve.
        record = {name: value for name, value in record.items() if name != "train_loss"}
    for key in _PROGRESS:
        if isinstance(record.get(key), str) and "/" in record[key]:
            step, _, planned = record[key].partition("/")
            record = {name: value for name, value in record.items() if name != key} | {
                "global_step": step,
                "max_steps": planned,
            }
    return records.as_row(line, record)


def recognises(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("log_history"), list)


def read(document: dict[str, Any], metric: str | None, label: str) -> Log:
    rows = (
        # `train_loss`, in the closing summary, is the mean of the whole run and no point of its curve.
        records.as_row(number, {name: value for name, value in row.items() if name != "train_loss"})
        for number, row in enumerate(document["log_history"], 1)
        if isinstance(row, dict)
    )
    [log] = records.read(
        records.batched(rows), metric, label=label, format="Hugging Face trainer state", split_runs=False
    )
    log.sampling = "interval_mean"
    log.settings = {name: str(document[name]) for name in _SETTINGS if name in document}
    # Trainer adds its closing summary only when training ends without an error, as on early stopping.
    last: dict[str, Any] = next((row for row in reversed(document["log_history"]) if _is_training(row)), {})
    log.ended_on_purpose = "train_runtime" in last
    return log


def _is_training(row: Any) -> bool:
    return isinstance(row, dict) and ("loss" in row or "train_runtime" in row)


def _read_folder(folder: Path, name: str, metric: str | None) -> list[Log] | None:
    """Read the state that came furthest. Each one holds the whole history up to its step."""
    checkpoints = {
        int(step): path
        for path in folder.glob(f"checkpoint-*/{_STATE}")
        if (step := path.parent.name.removeprefix("checkpoint-")).isdecimal()
    }
    paths = [*folder.glob(_STATE), *checkpoints.values()]
    if not paths:
        return None
    newest = max(paths, key=lambda path: path.stat().st_mtime)
    contenders = [*folder.glob(_STATE), *([checkpoints[max(checkpoints)]] if checkpoints else []), newest]
    states = {path: _load(path) for path in dict.fromkeys(contenders)}
    losses = {
        path: [
            (row.get("step"), str(row["loss"]))
            for row in state["log_history"]
            if isinstance(row, dict) and "loss" in row
        ]
        for path, state in states.items()
    }
    furthest = max(states, key=lambda path: len(losses[path]))
    for path, file_losses in losses.items():
        if file_losses != losses[furthest][: len(file_losses)]:
            raise InputError(
                f"{folder} holds states of two trainings: {path.relative_to(folder)} and "
                f"{furthest.relative_to(folder)} have different losses. Give the file that you mean."
            )
    log = read(states[furthest], metric, str(furthest))
    log.name, log.location, log.source = name, str(furthest.resolve()), str(furthest.relative_to(folder))
    return [log]


def _load(path: Path) -> dict[str, Any]:
    document = LogFile(path).json()
    if not recognises(document):
        raise InputError(f"{path} has no `log_history`. Give another checkpoint's {_STATE}.")
    return document


FORMAT = LogFormat("a Hugging Face Trainer's output folder", folder=_read_folder)
