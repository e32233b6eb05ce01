"""The signs of a NaN that a log's losses do not show."""

import numpy as np

from twinrun.analysis.curves.run import Floats
from twinrun.analysis.readers import names
from twinrun.analysis.readers.log import Log, Series, name_steps

# A loss that is printed with four decimals reaches 0 honestly only from close by.
_CLOSE_TO_ZERO = 0.01


def without_fillers(training: Series, other: Series) -> Series:
    """Drop the `nan` that some tables write as the training loss of an evaluation. A real one lasts."""
    if training.places is None or other.places is None:
        return training
    broken = ~np.isfinite(training.values)
    first = broken & ~np.append(False, broken[:-1])
    kept = ~(first & np.isin(training.places, other.places[np.isfinite(other.values)])) & ~broken.all()
    return Series(training.steps[kept], training.values[kept], training.places[kept])


def without_blanks(validation: Series, steps: Floats) -> Series:
    """Drop the `nan` that some tables write between evaluations. One where an evaluation was due is real."""
    finite = np.isfinite(validation.values)
    if validation.steps.size < 0.9 * steps.size or not 0 < finite.mean() <= 0.5:
        return validation
    measured = validation.steps[finite]
    due = measured[-1] + np.diff(measured, prepend=0).max() if measured[-1] > steps[0] else np.inf
    kept = finite | (validation.steps >= due)
    return Series(validation.steps[kept], validation.values[kept])


def with_zeros_as_nan(log: Log, records: Series, grad_norm: Series | None, warnings: list[str]) -> Series:
    """Turn into NaN the 0.0 that Hugging Face's Trainer logs for an interval of NaN losses."""
    values = records.values
    zero = values == 0
    if not zero.any() or (values < 0).any():  # A policy's loss has either sign, and 0 is among its values.
        return records
    last_other = np.maximum.accumulate(np.where(zero, -1, np.arange(values.size)))
    sudden = zero & (last_other >= 0) & ~(values[last_other] <= _CLOSE_TO_ZERO)
    if _is_from_trainer(log):
        hidden = sudden | (zero.all() and grad_norm is None)
    else:
        stays = last_other == last_other[-1]
        hidden = sudden & stays & (np.count_nonzero(zero & stays) > 1)
    if grad_norm is not None:
        hidden |= zero & np.isin(records.steps, grad_norm.steps[~np.isfinite(grad_norm.values)])
    if not hidden.any():
        return records
    warnings.append(
        f"The loss is exactly 0 at {name_steps(records.steps[hidden])}, which is how Hugging Face's Trainer "
        "logs a NaN, so it counts as one."
    )
    return Series(records.steps, np.where(hidden, np.nan, values), records.places)


def _is_from_trainer(log: Log) -> bool:
    """Recognise Trainer by its metrics' names, which TensorBoard, W&B and ms-swift keep."""
    logged = {names.plain(name).removeprefix("train ") for name in log.choices()}
    return log.format.startswith("Hugging Face") or bool(
        logged & {"learning rate", "percentage"}
        and (logged & {"epoch", "percentage"} or log.matched.count("'epoch'"))
    )


def broken_gradients(
    steps: Floats, grad_norm: Series, warnings: list[str]
) -> tuple[float | None, list[float]]:
    """Find the step from which the run ends on non-finite norms, and the same for earlier attempts.

    Such a run diverged, though no loss was logged after it. An overflow that it survives is a warning.
    """
    broken = ~np.isfinite(grad_norm.values)
    if not broken.any():
        return None, []
    ends = np.flatnonzero(np.append(grad_norm.steps[1:] < grad_norm.steps[:-1], True) & broken)
    since = np.maximum.accumulate(np.where(broken, 0, np.arange(1, broken.size + 1)))
    # A norm that is never finite is a placeholder, or the loss scaler's first steps.
    began = {int(end): float(grad_norm.steps[since[end]]) for end in ends if not broken.all()}
    final = began.pop(broken.size - 1, None) if grad_norm.steps[-1] >= steps[-1] else None
    began.pop(broken.size - 1, None)
    warnings.append(
        f"The grad norm is not finite at {name_steps(grad_norm.steps[broken])}"
        + ("; the loss is." if final is None else ", where the run ends.")
    )
    return final, list(began.values())
