"""Plan and start the runs of a command of which twinrun knows nothing but its log."""

import dataclasses
import json
import logging
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Literal, cast

from twinrun.configs import metrics
from twinrun.configs.schema import Arm, Config
from twinrun.errors import InputError, about_arm
from twinrun.formats.spec import Device, HeldOut, RunSpec, Settings, Values, named_apart
from twinrun.formats.store import ExperimentFolder
from twinrun.frameworks import commands, revisions
from twinrun.frameworks.command import resuming, words
from twinrun.frameworks.command.watch import LogWatch
from twinrun.frameworks.frozen import code_folder
from twinrun.frameworks.frozen.workspace import words_in_the_copy, working_folder
from twinrun.frameworks.protocol import ArmPair, Files, Trainer, Watch
from twinrun.processes import machine
from twinrun.processes.programs import Command, Program
from twinrun.processes.variables import RANK_VARIABLES, torchrun_variables
from twinrun.processes.workers import Workers

_DEFAULT_SEED = 1234
# The witness reads it.
_WORKSPACE = "TWINRUN_WORKSPACE"
# Users' text reaches these only as arguments.
_IN_A_FOLDER = 'cd "$1" && shift && exec "$@"'
_LAUNCHERS = re.compile(r"torchrun|torch\.distributed\.(run|launch)|deepspeed|accelerate|mpirun|srun")
_STARTS_AGAIN = "A command that is interrupted starts again from its first step."
_NUDGED = (
    "twinrun varies no seed here, and reruns might show no noise. So each run of a PyTorch model has its "
    "initial weights nudged as rounding would."
)


class CommandTrainer(Trainer):
    name = "command"

    def clear_caches(self) -> None:
        code_folder.forget()

    def arms(self, config: Config) -> list[ArmPair]:
        return [self.variant(config, ({}, {}), None)]

    def variant(self, config: Config, values: tuple[Values, Values], workers: Workers | None) -> ArmPair:
        _refuse_megatrons_keys(config)
        shared = [*words.split(config.trainer.command), *config.args]
        runs = []
        for arm, tuned in zip((config.baseline, config.arm), values, strict=True):
            with about_arm(arm.name):
                arm_words = words.with_tuned_values([*shared, *arm.args], tuned)
                runs.append(
                    _first_run(dataclasses.replace(config, steps=arm.steps or config.steps), arm, arm_words)
                )
        baseline, candidate = named_apart(*runs)
        if baseline.varied != candidate.varied:
            raise InputError("Only one arm is given {seed}. Put it into trainer.command.")
        return ArmPair(baseline, candidate, [_STARTS_AGAIN, *candidate.caveats])

    def resuming(self, run: RunSpec, step: int, arguments: list[str]) -> RunSpec:
        if not arguments:
            raise InputError(
                "Have the command save at that step, and give the words that make it resume, as in "
                "'+arm.resume_args=[--resume_from_checkpoint,{out}/checkpoint-{step}]'."
            )
        filled = [word.replace("{step}", str(step)) for word in arguments]
        words.check(filled)
        return dataclasses.replace(run, resume_at=step, resume_words=filled)

    def saved_step(self, folder: Path) -> int | None:
        return stop.step if (stop := resuming.stopped(folder)) else None

    def smoke(self, run: RunSpec, steps: int) -> RunSpec:
        if "steps" not in words.placeholders(run.words):
            raise InputError("cluster.smoke_steps needs {steps} in the command, to cut it short.")
        return super().smoke(run, steps)

    def resolve(self, run: RunSpec, workers: Workers) -> Callable[[], Settings]:
        return lambda: {"command": shlex.join(run.words), "world_size": str(run.world_size)}

    def check_metric(self, name: str, run: RunSpec, settings: Settings) -> None:
        if name != metrics.VALIDATION_LOSS:
            super().check_metric(name, run, settings)

    def blind_spots(self, baseline: RunSpec, candidate: RunSpec) -> list[str]:
        if not baseline.held_out:
            return []
        tokenizer = "" if baseline.held_out.bytes_per_token else ", with one tokenizer"
        return [f"twinrun cannot see that both commands validate on the same held-out data{tokenizer}."]

    def program(self, run: RunSpec, folder: ExperimentFolder, attempt: int, minutes: int | None) -> Program:
        values, copy = _values(run, folder), working_folder(run, folder)
        # Many scripts start torch.distributed whenever RANK is set.
        alone = f"unset {' '.join([*RANK_VARIABLES, *torchrun_variables(run, nodes=1)])}; "
        script = alone * (run.world_size == 1) + _IN_A_FOLDER
        resumes = self.saved_step(folder.run(run.id).checkpoints) is not None
        given = [*words_in_the_copy(run, copy), *run.resume_words * resumes]
        filled = [words.filled(word, values) for word in given]
        roots = _roots(run, copy)
        env = {
            "PYTHONUNBUFFERED": "1",
            # `uv run` would install the copy into the user's environment, in place of their own folder.
            **({"UV_NO_SYNC": "1"} if Path(run.code.path, ".venv").is_dir() else {}),
            **run.env,
            "PYTHONPATH": commands.python_path(run, roots),
            _WORKSPACE: json.dumps([run.code.path, str(copy)]),
        }
        return commands.with_witness(
            Command(["/bin/sh", "-c", script, "twinrun", str(copy), *filled], env, roots)
        )

    def shown(self, run: RunSpec, program: Program) -> str:
        assert isinstance(program, Command)
        copy, *command = program.words[4:]
        typed = [word.replace(copy, run.code.path) for word in command]
        return f"cd {shlex.quote(run.code.path)} && {commands.as_typed(run, Command(typed, run.env))}"

    def prepare_attempt(self, run: RunSpec, folder: ExperimentFolder, workers: Workers | None) -> None:
        stored = folder.run(run.id)
        if resuming.can_resume(stored):
            return
        if stored.last_step():
            logging.getLogger(__name__).warning(f"{run.name} ({run.id}) starts again from its first step.")
        # A script that resumed from what it finds there would log only a part of its curve.
        stored.set_outputs_aside()
        stored.outputs.mkdir(exist_ok=True)
        stored.forget_metrics()

    def watch(self, run: RunSpec, folder: ExperimentFolder, attempt: int, workers: Workers | None) -> Watch:
        stored, log, pattern = folder.run(run.id), run.flags.get("log"), run.flags.get("pattern")
        place = Path(words.filled(str(log), _values(run, folder))) if log else None
        of_log = LogWatch(run, stored, attempt, place, str(pattern) if pattern else None)
        if run.stop_to_resume(self.saved_step(stored.checkpoints) or 0):
            return resuming.StoppingWatch(run, stored, attempt, of_log)
        return of_log

    def versions(self, run: RunSpec) -> dict[str, str]:
        return {"code": run.code.name}

    def files(self, run: RunSpec) -> Files:
        return Files(others=[Path(run.code.path)], is_frozen=True)


def _first_run(config: Config, arm: Arm, command: list[str]) -> RunSpec:
    words.check([*command, config.trainer.log or ""])
    command, python_path = words.without_python_path(command)
    env = commands.environment(config, arm) | python_path
    if config.steps is None:
        raise InputError("Add steps=N, the length of a run. Without it, one that stops early would pass.")
    if config.trainer.log and not config.trainer.log.startswith("{out}"):
        raise InputError("trainer.log must begin with {out}, or all runs would log to one place.")
    code = revisions.code_of(config, arm)
    folder = Path(revisions.exported(code).path or ".").expanduser().resolve()
    if code.rev:
        named = [*command, *env.get("PYTHONPATH", "").split(os.pathsep)]
        _refuse_the_working_tree(named, revisions.repository(code).folder, folder)
    if not folder.is_dir():
        raise InputError(f"code.path: {folder} is not a folder.")
    has_gpus = config.cluster.gpus_per_node if config.cluster.name == "slurm" else machine.gpus()
    device = cast(Device, config.device or ("cuda" if has_gpus else "cpu"))
    world_size = arm.world_size or config.world_size or 1
    launcher = next(filter(_LAUNCHERS.fullmatch, (Path(word).name for word in command[:3])), None)
    if launcher and (device == "cuda" or world_size > 1):
        raise InputError(
            f"Leave {launcher} out of the command, and set world_size=N. twinrun then starts each rank on "
            "a GPU of its own, with the variables that torchrun sets."
        )
    reading = {"log": config.trainer.log, "pattern": config.trainer.pattern}
    return RunSpec(
        arm=arm.name,
        replicate=0,
        words=command,
        flags={
            "seed": config.seed or _DEFAULT_SEED,
            "steps": config.steps,
            **{key: value for key, value in reading.items() if value},
        },
        env=env,
        unset=commands.unset_variables(config, arm),
        trainer=CommandTrainer.name,
        ranks="real",
        device=device,
        world_size=world_size,
        varied=(varied := _what_varies(config, command)),
        nudged=varied != "seed",
        caveats=[_NUDGED] * (varied != "seed"),
        code=code_folder.source(folder, revisions.name_of(folder), Path(config.out).expanduser().resolve()),
        container=commands.container(config),
        pad_for_alignment=None,
        versions={},
        last_step=config.steps,
        held_out=HeldOut(name="the command's own validation set", bytes_per_token=arm.data.bytes_per_token)
        if config.ablation
        else None,
    )


def _refuse_the_working_tree(given: list[str], repository: Path, export: Path) -> None:
    """Refuse a command that names code in the working tree by its absolute path.

    Every commit would run the same file. A folder without code may hold data that git does not track.
    """
    for path in (Path(word.rpartition("=")[2]) for word in given):
        if path.is_absolute() and path.is_relative_to(repository):
            exported = export / path.relative_to(repository)
            if exported.is_file() or any(exported.glob("*.py")) or any(exported.glob("*/__init__.py")):
                raise InputError(
                    f"{path} is in the working tree, so code.rev would not change it. "
                    f"Write {path.relative_to(repository)}: the command starts in the commit's own folder."
                )


def _roots(run: RunSpec, copy: Path) -> list[str]:
    """Return a commit's package folders, which must win over an editable install of the working tree."""
    export = Path(run.code.path)
    return [
        str(copy / name) for name in ("", "src") if revisions.commit_in(export) and (export / name).is_dir()
    ]


def _what_varies(config: Config, command: list[str]) -> Literal["rounding", "seed", "unknown"]:
    if "seed" in words.placeholders(command):
        return "rounding" if config.vary == "rounding" else "seed"
    if config.vary == "seed" or config.seed:
        raise InputError(
            "The command has no {seed}, so no seed would reach it. Add one, as in --seed {seed}."
        )
    return "rounding" if config.vary else "unknown"


def _refuse_megatrons_keys(config: Config) -> None:
    for what in commands.megatrons_keys(config):
        raise InputError(
            f"trainer=command cannot act on {what}. Change an arm with +arm.args=[...], +arm.env.NAME=VALUE "
            "or arm.code.path=DIR."
        )


def _values(run: RunSpec, folder: ExperimentFolder) -> dict[str, object]:
    return {
        "seed": run.seed,
        "steps": run.last_step,
        "replicate": run.replicate,
        "out": folder.run(run.id).outputs,
    }
