"""What each rank of an attempt executes."""

import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from twinrun.formats.spec import Flags, RunSpec, command_line
from twinrun.formats.store import ExperimentFolder
from twinrun.frameworks.megatron.arms import inputs, sources
from twinrun.frameworks.megatron.attempts import checkpoints
from twinrun.harness.witness import sitecustomize as witness

PACKAGES = Path(witness.__file__).parents[3]
"""The folder that holds this twinrun."""

_SCRIPTS = PACKAGES / "twinrun/harness/megatron/scripts"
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
    if run.purpose == "preflight":
        return _watched(_preflight(run, folder), notes)
    if run.script is None:
        arguments = {"folder": str(folder.run(run.id).path), "attempt": attempt, "more_flags": more_flags}
        return Call("twinrun.harness.train:train", arguments, notes)
    flags = {**script_flags(run, folder, attempt), **more_flags}
    if run.device == "cpu":
        return Call("twinrun.harness.script:train", {"flags": flags, "cache": str(sources.cache())}, notes)
    return _watched(script_command(run, flags), notes)


def is_plain(run: RunSpec) -> bool:
    """Whether its ranks run a script, with no twinrun on their path."""
    return run.device == "cuda" and (run.script is not None or run.purpose == "preflight")


def import_folders(run: RunSpec) -> list[str]:
    """What a script needs on its path."""
    return [run.code.path, *([str(Path(run.script.path).parent)] if run.script else [])]


def _preflight(run: RunSpec, folder: ExperimentFolder) -> Command:
    needs = {
        "world_size": run.world_size,
        "paths": _needed_paths(run),
        "reads_datasets": run.script is not None,
    }
    command = script_command(run, {**run.flags, "save": str(folder.run(run.id).checkpoints)})
    python, script = command.words[:2], command.words[2:]
    return Command([*python, str(_SCRIPTS / "preflight.py"), json.dumps(needs), *script], command.env)


def _needed_paths(run: RunSpec) -> list[str]:
    """One in each folder, since a blend can list thousands."""
    given = [Path(each if Path(each).exists() else f"{each}.idx") for each in run.inputs]
    named = [file for files in inputs.named_files(run).values() for file in files]
    files = {file.parent: file for file in sorted([*given, *named])}.values()
    on_path = map(Path, run.env.get("PYTHONPATH", "").split(os.pathsep))
    packages = [each for each in on_path if each.is_absolute() and each.exists()]
    stored = [each.path for each in (run.branch, run.data) if each]
    return [str(each) for each in (*files, *packages, *inputs.cache_folders(run), *stored)]


def _watched(command: Command, notes: dict[str, str]) -> Command:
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
    """The built-in trainer has no script, and ours then stands for it."""
    script = run.script.path if run.script else str(_SCRIPTS / "pretrain_gpt.py")
    inherited = None if "PYTHONPATH" in run.unset else os.environ.get("PYTHONPATH")
    folders = [*import_folders(run), run.env.get("PYTHONPATH", inherited)]
    env = {
        **run.env,
        # With the script's folder first on the path, a Megatron beside it would win over `code`.
        "PYTHONSAFEPATH": "1",
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, folders))),
    }
    if run.pad_for_alignment is not None:
        env["GTP_PAD_FOR_ALIGNMENT"] = str(run.pad_for_alignment)
    return Command([sys.executable, "-u", script, *command_line(flags)], env)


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
