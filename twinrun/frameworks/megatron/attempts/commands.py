"""The command line that starts a Megatron script: where it loads from, and what it writes."""

import json
import sys
from dataclasses import replace
from pathlib import Path

from twinrun.formats.spec import Flags, RunSpec, command_line
from twinrun.formats.store import ExperimentFolder
from twinrun.frameworks.commands import data_cache, python_path
from twinrun.frameworks.megatron.arms import inputs
from twinrun.frameworks.megatron.attempts import checkpoints
from twinrun.frameworks.protocol import own_packages
from twinrun.processes.programs import PACKAGES, Command

_SCRIPTS = PACKAGES / "twinrun/harness/megatron/scripts"
_LEARNING_RATES = ("lr-warmup-init", "decoupled-lr", "decoupled-min-lr")


def time_limit(minutes: int | None) -> Flags:
    return {"exit-duration-in-mins": minutes} if minutes else {}


def preflight_command(run: RunSpec, folder: ExperimentFolder) -> Command:
    needs = {
        "world_size": run.world_size,
        "paths": _needed_paths(run),
        "reads_datasets": run.script is not None,
    }
    command = script_command(run, {**run.flags, "save": str(folder.run(run.id).checkpoints)})
    python, script = command.words[:2], command.words[2:]
    return replace(command, words=[*python, str(_SCRIPTS / "preflight.py"), json.dumps(needs), *script])


def _needed_paths(run: RunSpec) -> list[str]:
    """List the paths that the run needs, with one file in each folder, since a blend can list thousands."""
    given = [Path(path if Path(path).exists() else f"{path}.idx") for path in run.inputs]
    named = [file for files in inputs.named_files(run).values() for file in files]
    files = {file.parent: file for file in sorted([*given, *named])}.values()
    stored = [source.path for source in (run.branch, run.data, run.held_out_text) if source]
    return [str(path) for path in (*files, *own_packages(run), *inputs.cache_folders(run), *stored)]


def script_command(run: RunSpec, flags: Flags) -> Command:
    """Build the command that runs the arm's script with these flags.

    The built-in trainer has no script, and ours then stands for it.
    """
    script = run.script.path if run.script else str(_SCRIPTS / "pretrain_gpt.py")
    needed = [run.code.path, *([str(Path(run.script.path).parent)] if run.script else [])]
    env = {
        **run.env,
        # With the script's folder first on the path, a Megatron beside it would win over `code`.
        "PYTHONSAFEPATH": "1",
        "PYTHONPATH": python_path(run, needed),
    }
    if run.pad_for_alignment is not None:
        env["GTP_PAD_FOR_ALIGNMENT"] = str(run.pad_for_alignment)
    return Command([sys.executable, "-u", script, *command_line(flags)], env, needed)


def script_flags(run: RunSpec, folder: ExperimentFolder, attempt: int) -> Flags:
    """Return the run's flags, with those that say where it starts and what it writes."""
    stored = folder.run(run.id)
    cache = data_cache(run, folder)
    flags: Flags = {"data-cache-path": str(cache), **run.flags, "save": str(stored.checkpoints)}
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
        # Megatron saves and exits at the next multiple of this, and its schedule does not change.
        **({"exit-interval": run.pause_at} if run.pause_at else {}),
    }


def resaved(checks: Path) -> Path:
    """Return the folder in which a check leaves the weights that it loaded."""
    return checks / "torch_dist"


def starting_point(run: RunSpec, folder: ExperimentFolder) -> Path:
    """Return the checkpoint whose weights a script's run starts from."""
    if run.branch:
        return checkpoints.of_step(Path(run.branch.path), run.first_step)
    assert run.init
    init = folder.run(run.init).checkpoints
    return checkpoints.of_step(init, checkpoints.saved_step(init) or 0)


def _start(run: RunSpec, folder: ExperimentFolder) -> Flags:
    if run.branch:
        # Unlike a pretrained checkpoint, this keeps the optimizer's state, the count and the data position.
        return {"load": run.branch.path, "ckpt-step": run.first_step}
    if run.held_out:
        return {"load": str(folder.run(run.id).checkpoints)}
    assert run.init
    init, run_checkpoints = str(folder.run(run.init).checkpoints), str(folder.run(run.id).checkpoints)
    return {"pretrained-checkpoint": init, "load": run_checkpoints}
