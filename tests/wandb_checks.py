"""What the tests of syncing to W&B share."""

import json
import subprocess
import sys
import time

import psutil


def wait_for(condition, seconds=90):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.05)


def offline_records(out, run_id):
    """The records of a run's one offline folder, as W&B's own tool reads them."""
    [folder] = (out / "wandb").glob(f"offline-run-*-{run_id}-*")
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(folder)]
    lines = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return [json.loads(line) for line in lines.splitlines()]


def offline_history(out, run_id):
    return [
        record["history"]["item"] for record in offline_records(out, run_id) if record["type"] == "history"
    ]


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))
