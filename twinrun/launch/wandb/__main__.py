"""Follow run folders until told to finish. On failure, standard output holds the reason."""

import os
import sys
import threading
import time
from pathlib import Path

import pydantic

from twinrun.formats.store import ExperimentFolder
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.wandb.outbox import Outbox
from twinrun.launch.wandb.request import SyncRequest

_POLL_SECONDS = 1.0
# A poll reads whole metric files, and the cores belong to the training.
_REST_FOR_EACH_SECOND_OF_WORK = 20


def main() -> None:
    request = pydantic.TypeAdapter(SyncRequest).validate_json(sys.stdin.readline())
    finish = threading.Event()
    threading.Thread(target=_watch_launch, args=(finish,), daemon=True).start()
    try:
        _serve(request, finish)
    except BaseException as error:
        print(str(error).strip() or type(error).__name__, flush=True)
        # At a normal exit the client would wait for the server that has just failed.
        os._exit(1)
    os._exit(0)


def _watch_launch(finish: threading.Event) -> None:
    """Set `finish` when the launch says so, and exit when it ends.

    The input ends when the launch does, however it dies. W&B's own service ends with this process.
    """
    for _ in sys.stdin:
        finish.set()
    os._exit(1)


def _serve(request: SyncRequest, finish: threading.Event) -> None:
    # Imported late, so that a launch that dies during these seconds is noticed.
    import wandb

    from twinrun.launch.wandb.history import RunHistory
    from twinrun.launch.wandb.summary import send_summary

    folder = ExperimentFolder(Path(request.folder))
    experiment, outbox = Experiment.load(folder), Outbox(folder.out, request.target)
    specs = {run.id: run for run in experiment.runs()}
    histories = [RunHistory(experiment, specs[run_id], folder.run(run_id), outbox) for run_id in request.runs]
    while not finish.is_set():
        started = time.process_time()
        for history in histories:
            history.catch_up()
        finish.wait(max(_POLL_SECONDS, _REST_FOR_EACH_SECOND_OF_WORK * (time.process_time() - started)))
    for history in histories:
        history.catch_up()
        history.close()
    if request.page:
        send_summary(experiment, folder, outbox, Path(request.page))
    if request.workspace:
        from twinrun.launch.wandb.workspace import save_workspace

        save_workspace(experiment, folder, outbox)
    wandb.teardown()


if __name__ == "__main__":
    main()
