"""Open and close W&B runs, with nothing sent but what we give, and no wait without an end."""

import contextlib
import re
import shutil
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import wandb

from twinrun.launch.wandb.outbox import Outbox
from twinrun.secrets import redacted

ANSWER_SECONDS = 30
_UPLOAD_SECONDS = 600
_WAS_DELETED = "previously created and deleted"
_LONGEST_TAG = 64
_ROWS_LOST = re.compile(r'"filestream: fatal error: (?:filestream: )?([^"]*?)(?: url=|")')


def open_run(outbox: Outbox, known_as: str, **described: Any) -> wandb.Run:
    """Open or resume a W&B run.

    Its `step` is the first that W&B does not have yet. A run that was deleted there gets a new id.
    """
    while True:
        run_id = outbox.run_id(known_as)
        try:
            return _open(outbox, run_id, **described)
        except (wandb.Error, NoAnswer) as error:
            # The client retries a conflict in silence, and then only its log has the server's words.
            logs = outbox.path.glob(f"run-*-{run_id}/logs/debug-internal.log")
            said = [str(error), *(log.read_text(encoding="utf-8", errors="replace") for log in logs)]
            if not any(_WAS_DELETED in text for text in said) or not outbox.retire(known_as):
                raise


def _open(
    outbox: Outbox,
    run_id: str,
    *,
    name: str,
    group: str,
    kind: str,
    tags: Sequence[str],
    config: dict[str, Any],
) -> wandb.Run:
    mode: Literal["online", "offline"] = "online" if outbox.target.mode == "online" else "offline"
    if mode == "offline":
        # Offline runs cannot resume, and a kill loses their last rows, so each is written anew.
        for earlier in outbox.path.glob(f"offline-run-*-{run_id}"):
            shutil.rmtree(earlier)
    with deadline(ANSWER_SECONDS):
        return wandb.init(
            id=run_id,
            project=outbox.target.project,
            entity=outbox.target.entity,
            mode=mode,
            resume="allow" if mode == "online" else None,
            reinit="create_new",
            dir=outbox.out,
            job_type=kind,
            **redacted({"name": name, "group": group, "config": config}),
            tags=[tag[:_LONGEST_TAG] for tag in redacted(list(tags)) if tag],
            # This process's console, machine, code and packages say nothing about the run.
            settings=wandb.Settings(
                silent=True,
                console="off",
                save_code=False,
                disable_git=True,
                disable_job_creation=True,
                use_dot_wandb=False,
                x_disable_meta=True,
                x_disable_stats=True,
                x_disable_machine_info=True,
                x_save_requirements=False,
            ),
        )


def close_run(run: wandb.Run, *, failed: bool = False) -> None:
    log = Path(run.settings.log_internal)
    with deadline(_UPLOAD_SECONDS):
        run.finish(exit_code=int(failed))
    # When the server refuses the rows for good, `finish` returns as if all were well. Only its log tells.
    if lost := _ROWS_LOST.search(log.read_text(encoding="utf-8", errors="replace")):
        raise ConnectionError(f"the server refused a run's rows ({lost[1]})")


@contextlib.contextmanager
def deadline(seconds: int) -> Iterator[None]:
    """Raise `NoAnswer` if the block takes longer than this. The client retries a dead server for days."""

    def give_up(*_: object) -> None:
        raise NoAnswer(f"no answer in {seconds} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


class NoAnswer(BaseException):
    """Not an Exception, which the client would catch and retry."""
