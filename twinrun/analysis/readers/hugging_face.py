"""The `trainer_state.json` of Hugging Face's Trainer."""

from typing import Any

from twinrun.analysis.readers import records
from twinrun.analysis.readers.log import Log

_SETTINGS = ("train_batch_size", "max_steps", "num_train_epochs", "logging_steps")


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
