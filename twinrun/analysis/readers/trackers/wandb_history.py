"""Runs on a W&B server, each with its full history."""

from collections.abc import Iterator
from typing import Any

from twinrun.analysis.readers.log import Log, as_settings, flatten
from twinrun.analysis.readers.log_format import LogFormat
from twinrun.analysis.readers.tables import records
from twinrun.errors import InputError
from twinrun.secrets import scrub

_SCHEME = "wandb://"
_TIMEOUT_SECONDS = 30


def _read(address: str, metric: str | None) -> list[Log] | None:
    """Read `wandb://ENTITY/PROJECT/NAME`: the run with that id or, if there is none, that group."""
    if not address.startswith(_SCHEME):
        return None
    parts = address.removeprefix(_SCHEME).rstrip("/").split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise InputError(f"{address!r} should be {_SCHEME}ENTITY/PROJECT/RUN_ID, or end in a group's name.")
    entity, project, name = parts

    import wandb

    try:
        api = wandb.Api({"entity": entity}, timeout=_TIMEOUT_SECONDS)
        runs = _run_with_id(api, entity, project, name) or list(
            api.runs(f"{entity}/{project}", filters={"group": name}, lazy=False)
        )
        logs = [_read_run(run, f"{_SCHEME}{entity}/{project}/{run.id}", metric) for run in runs]
    except InputError:
        raise
    except Exception as error:  # The client's errors share no base class.
        raise InputError(
            f"W&B could not deliver {address}: {scrub(str(error))!r:.400}. "
            "Check the address, your login (`wandb login`) and WANDB_BASE_URL."
        ) from None
    if not logs:
        raise InputError(
            f"{entity}/{project} has no run with the id {name!r} and no group of that name. "
            "A run's id is the last part of its URL, not its display name."
        )
    return logs


def _run_with_id(api: Any, entity: str, project: str, name: str) -> list[Any]:
    from wandb.apis.public.runs import RunNotFoundError

    if "/" in name or ":" in name:
        return []
    try:
        return [api.run(f"{entity}/{project}/{name}")]
    except Exception as error:
        if isinstance(getattr(error, "exc", None) or error, RunNotFoundError):
            return []
        raise


def _read_run(run: Any, address: str, metric: str | None) -> Log:
    last_step = run.lastHistoryStep
    reached = -1

    def rows() -> Iterator[records.Row]:
        nonlocal reached
        # With `keys`, the client drops each row that lacks one; and its cache is never refreshed.
        for number, row in enumerate(run.scan_history(use_cache=False), 1):
            reached = max(reached, row.get("_step", -1))
            yield records.as_row(
                number, {name: value for name, value in flatten(row).items() if value is not None}
            )

    [log] = records.read(records.batched(rows()), metric, label=address, format="W&B", split_runs=False)
    log.name, log.location, log.settings = run.name or run.id, address, as_settings(run.config)
    if reached < last_step:
        log.warnings.append(f"W&B delivered the history only up to its step {reached} of {last_step}.")
    if run.state != "finished":
        log.warnings.append(f"The run is not finished: its state on W&B is {run.state!r}.")
    return log


FORMAT = LogFormat("wandb://ENTITY/PROJECT/RUN", address=_read)
