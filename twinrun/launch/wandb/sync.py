"""Sync runs to W&B. Another process does it from the run folders, so no fault of W&B's can touch a run."""

import contextlib
import dataclasses
import json
import logging
import os
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder
from twinrun.launch.plan.experiment import Experiment, WandbProject
from twinrun.launch.wandb.outbox import Outbox, run_name, summary_name, workspace_name
from twinrun.launch.wandb.request import SyncRequest
from twinrun.secrets import redacted

AFTER_TRAINING_SECONDS = 45
"""How long W&B may hold up a launch, and on a cluster its GPUs, once the runs have ended."""
AFTER_VERDICT_SECONDS = 120
_LONGEST_REASON = 300
# They describe the user's own W&B run or sweep, and would be stamped on every run of ours.
_NOT_INHERITED = ("SERVICE", "SWEEP_ID", "RUN_ID", "RESUME", "NOTES", "CONFIG_PATHS", "LAUNCH")

_given_up: set[tuple[Path, str]] = set()
"""The launches that have had their one warning."""


@contextlib.contextmanager
def syncing(experiment: Experiment, folder: ExperimentFolder, runs: Sequence[RunSpec]) -> Iterator[None]:
    """Send `runs` to W&B while the block trains them."""
    trained = [run.id for run in runs if run.purpose == "train"]
    if not (trained and _is_on(experiment, folder)):
        yield
        return
    request = SyncRequest(folder=str(folder.path), target=experiment.wandb, runs=trained)
    with _sending(request, AFTER_TRAINING_SECONDS, lambda reason: _warn(experiment, folder, reason)):
        yield


def sync_result(experiment: Experiment, folder: ExperimentFolder, page: Path) -> str | None:
    """Send what W&B still lacks, such as reused runs and the summary. Returns where to look."""
    if not _is_on(experiment, folder):
        return None
    request = _request_for_experiment(experiment, folder, experiment.wandb, page, again=False)
    if request.runs or request.page or request.workspace:
        with _sending(request, AFTER_VERDICT_SECONDS, lambda reason: _warn(experiment, folder, reason)):
            pass
    return _address(experiment, folder, experiment.wandb) if _is_on(experiment, folder) else None


def sync(experiment: Experiment, folder: ExperimentFolder, target: WandbProject, page: Path) -> str:
    """Send the whole experiment, whatever was sent before. Returns where to look."""
    failures: list[str] = []
    with _sending(
        _request_for_experiment(experiment, folder, target, page, again=True), None, failures.append
    ):
        pass
    if failures:
        raise InputError(
            f"W&B did not take the experiment: {failures[0]}. "
            "Check the network and `wandb login`, then sync again."
        )
    return _address(experiment, folder, target)


def _request_for_experiment(
    experiment: Experiment, folder: ExperimentFolder, target: WandbProject, page: Path, *, again: bool
) -> SyncRequest:
    outbox = Outbox(folder.out, target)

    def is_due(name: str) -> bool:
        return again or not outbox.has_sent(name)

    stored = {run.id: folder.run(run.id) for run in experiment.runs()}
    return SyncRequest(
        folder=str(folder.path),
        target=target,
        runs=[run_id for run_id, run in stored.items() if run.exists() and is_due(run_name(run))],
        page=str(page) if is_due(summary_name(folder)) else None,
        # Saved again, it would be a second view, and the user may have rearranged the first.
        workspace=target.mode == "online" and not outbox.has_sent(workspace_name(experiment, folder)),
    )


def _address(experiment: Experiment, folder: ExperimentFolder, target: WandbProject) -> str:
    outbox = Outbox(folder.out, target)
    return outbox.address(workspace_name(experiment, folder)) or f"offline, in {outbox.path}"


def _is_on(experiment: Experiment, folder: ExperimentFolder) -> bool:
    return experiment.wandb.mode != "off" and (folder.path, experiment.launched_at) not in _given_up


def _warn(experiment: Experiment, folder: ExperimentFolder, reason: str) -> None:
    _given_up.add((folder.path, experiment.launched_at))
    offline = ["--offline"] * (experiment.wandb.mode == "offline")
    command = shlex.join(["twinrun", "sync", str(folder.path), *offline])
    advice = f"No run is affected. Catch up later with: {command}"
    logging.getLogger(__name__).warning(f"warning: W&B is not up to date: {reason}. {advice}")


@contextlib.contextmanager
def _sending(request: SyncRequest, patience: float | None, failed: Callable[[str], None]) -> Iterator[None]:
    """Run the process that sends to W&B for the length of the block.

    `failed` is called at most once, as soon as there is a reason.
    """
    dropped = {f"WANDB_{name}" for name in _NOT_INHERITED}
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "twinrun.launch.wandb"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        env={name: value for name, value in os.environ.items() if name not in dropped},
        start_new_session=True,
    )
    ended_by_us = threading.Event()

    def listen() -> None:
        assert process.stdout
        said = process.stdout.readline().decode(errors="replace")
        if (status := process.wait()) and not ended_by_us.is_set():
            failed(_one_line(said) or f"its process ended with status {status}")

    def tell(line: str) -> None:
        assert process.stdin
        # If the process has died, the listener says why.
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(f"{line}\n".encode())

    def finish() -> None:
        tell("finish")
        listener.join(patience)
        if listener.is_alive() and process.poll() is None:
            ended_by_us.set()
            failed(f"it was not done {patience:g} s after the runs")

    listener = threading.Thread(target=listen, daemon=True)
    with process:
        try:
            listener.start()
            tell(json.dumps(dataclasses.asdict(request)))
            try:
                yield
            except Exception:
                # The runs beside one that failed are whole. An interrupt does not wait for W&B.
                finish()
                raise
            finish()
        finally:
            ended_by_us.set()
            process.kill()
            listener.join()


def _one_line(said: str) -> str:
    words = " ".join(redacted(said).split())[:_LONGEST_REASON].rstrip(".")
    return "".join(filter(str.isprintable, words))
