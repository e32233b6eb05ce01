"""What each rank of an attempt executes."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from twinrun.launch import checkpoints, sources
from twinrun.spec import Flags, RunSpec, command_line
from twinrun.store import ExperimentFolder
from twinrun.witness import sitecustomize as witness

_LEARNING_RATES = ("lr-warmup-init", "decoupled-lr", "decoupled-min-lr")


@dataclass(frozen=True)
class Call:
    """A function of the harness. It also gets the run's `spec` and a `rendezvous`."""

    target: str
    arguments: dict[str, Any]
    env: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Command:
    """A program that reads torch.distributed's usual variables, to which `env` adds."""

    words: list[str]
    env: dict[str, str] = field(default_factory=dict)


def job(run: RunSpec, folder: ExperimentFolder, attempt: int, more_flags: Flags) -> Call | Command:
    """`more_flags` must not change the result, as a time limit does not."""
    notes = {witness.NOTES: str(folder.run(run.id).notes_prefix(attempt))}
    if run.script is None:
        arguments = {"folder": str(folder.run(run.id).path), "attempt": attempt, "more_flags": more_flags}
        return Call("twinrun.harness.train:train", arguments, notes)
    flags = {**script_flags(run, folder, attempt), **more_flags}
    if run.device == "cpu":
        return Call("twinrun.harness.script:train", {"flags": flags, "cache": str(sources.cache())}, notes)
    command = script_command(run, flags)
    path = os.pathsep.join([str(Path(witness.__file__).parent), command.env["PYTHONPATH"]])
    return Command(command.words, {**command.env, **notes, "PYTHONPATH": path})


def as_command(job: Call | Command, run: RunSpec, job_file: Path) -> Command:
    """A program for each rank. For a call, it reads what to call from `job_file`."""
    if isinstance(job, Command):
        return job
    return Command(
        [sys.executable, "-P", "-u", "-m", "twinrun.harness.rank", str(job_file)], {**run.env, **job.env}
    )


def script_command(run: RunSpec, flags: Flags) -> Command:
    assert run.script
    inherited = None if "PYTHONPATH" in run.unset else os.environ.get("PYTHONPATH")
    folders = [run.code.path, str(Path(run.script.path).parent), run.env.get("PYTHONPATH", inherited)]
    env = {
        **run.env,
        # With the script's folder first on the path, a Megatron beside it would win over `code`.
        "PYTHONSAFEPATH": "1",
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, folders))),
    }
    if run.pad_for_alignment is not None:
        env["GTP_PAD_FOR_ALIGNMENT"] = str(run.pad_for_alignment)
    return Command([sys.executable, "-u", run.script.path, *command_line(flags)], env)


def script_flags(run: RunSpec, folder: ExperimentFolder, attempt: int) -> Flags:
    """The run's flags, with those that say where it starts and what it writes."""
    stored = folder.run(run.id)
    flags: Flags = {"data-cache-path": str(folder.data_cache), **run.flags, "save": str(stored.checkpoints)}
    if "record-memory-history" in flags:
        flags["memory-snapshot-path"] = str(stored.path / "memory.pickle")
    if run.purpose == "init":
        # One step at a learning rate of 0 moves no weight. `train-iters` stays, since it sizes the index.
        kept = {name: value for name, value in flags.items() if name not in _LEARNING_RATES}
        return {
            **kept,
            "lr": 0.0,
            "min-lr": 0.0,
            "exit-interval": 1,
            "no-save-optim": True,
            "no-save-rng": True,
        }
    if run.purpose == "check":
        resave: Flags = {"ckpt-convert-format": "torch_dist", "ckpt-convert-save": str(stored.checkpoints)}
        # Megatron exits right after this save, and would not wait for one in the background.
        flags.pop("async-save", None)
        # `no-save-optim` would spare a large write, but it also stops Megatron from loading that state.
        return {**flags, **_start(run, folder), **resave}
    resumes = checkpoints.saved_step(stored.checkpoints) is not None
    return {
        **flags,
        **({"load": str(stored.checkpoints)} if resumes else _start(run, folder)),
        "tensorboard-dir": str(stored.events(attempt)),
    }


def resaved(checks: Path) -> Path:
    """Where a check job leaves what it loaded."""
    return checks / "torch_dist"


def starting_point(run: RunSpec, folder: ExperimentFolder) -> Path:
    """The checkpoint whose weights a script's run starts from."""
    if run.branch:
        return checkpoints.of_step(Path(run.branch.path), run.first_step)
    assert run.init
    init = folder.run(run.init).checkpoints
    return checkpoints.of_step(init, checkpoints.saved_step(init) or 0)


def init_of(run: RunSpec, folder: ExperimentFolder) -> Path:
    """The checkpoints from which a run starts."""
    assert run.init
    is_own = run.nudged and run.takes_steps
    return folder.run(run.id).path / "init" if is_own else folder.run(run.init).checkpoints


def _start(run: RunSpec, folder: ExperimentFolder) -> Flags:
    if run.branch:
        # Unlike a pretrained checkpoint, this keeps the optimizer's state, the count and the data position.
        return {"load": run.branch.path, "ckpt-step": run.first_step}
    init, own = str(init_of(run, folder)), str(folder.run(run.id).checkpoints)
    return {"pretrained-checkpoint": init, "load": own}
