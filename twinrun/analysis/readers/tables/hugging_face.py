"""The `trainer_state.json` of Hugging Face's Trainer."""

from typing import Any

from twinrun.analysis.readers.log import Log
from twinrun.analysis.readers.tables import records

_PROGRESS = ("global_step/max_steps", "iteration")
"""Where ms-swift writes `30/1000`."""
_SETTINGS = ("train_batch_size", "max_steps", "num_train_epochs", "logging_steps")


def as_row(line: int, record: dict[str, Any]) -> records.Row:
    """A record of Trainer's, or of a framework on top of it, such as ms-swift."""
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
    [log] = records.read(rows, metric, label=label, format="Hugging Face trainer state", split_runs=False)
    log.sampling = "interval_mean"
    log.settings = {name: str(document[name]) for name in _SETTINGS if name in document}
    # Trainer adds its closing summary only when training ends without an error, as on early stopping.
    last: dict[str, Any] = next((row for row in reversed(document["log_history"]) if _is_training(row)), {})
    log.ended_on_purpose = "train_runtime" in last
    return log


def _is_training(row: Any) -> bool:
    return isinstance(row, dict) and ("loss" in row or "train_runtime" in row)
