"""`trainer=torchtitan`: its own module, config and overrides, with one seed checkpoint for both arms."""

import dataclasses
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from twinrun.configs import metrics
from twinrun.configs.schema import Config
from twinrun.formats.spec import RunSpec, Settings, Values
from twinrun.formats.store import ExperimentFolder
from twinrun.frameworks import commands
from twinrun.frameworks.copying import files_under
from twinrun.frameworks.protocol import ArmPair, Files, Trainer, Watch
from twinrun.frameworks.torchtitan import arms, assets, checkpoints, held_out, sources
from twinrun.frameworks.torchtitan.watches import SeedWatch, TrainingWatch
from twinrun.processes.programs import PACKAGES, Command, Program, call, harness
from twinrun.processes.workers import Workers

_CACHES = ("HF_HOME", "HF_DATASETS_CACHE")
_USERS_FILES = (arms.TOKENIZER, arms.DATASET)
_SET_FOR_EACH_RUN = ("debug.seed", "metrics.log_freq", "checkpoint.enable", "checkpoint.keep_latest_k")


class TorchtitanTrainer(Trainer):
    name = "torchtitan"
    fingerprints = ("init", "data")
    can_pause = True

    def clear_caches(self) -> None:
        arms.forget()

    def arms(self, config: Config) -> list[ArmPair]:
        return [arms.pair(config)]

    def variant(self, config: Config, values: tuple[Values, Values], workers: Workers) -> ArmPair:
        return arms.pair(config, values, workers)

    def replicate(self, arms: ArmPair, index: int, numbers: tuple[int, int]) -> tuple[RunSpec, RunSpec]:
        baseline, candidate = super().replicate(arms, index, numbers)
        if baseline.held_out:
            return baseline, candidate
        init = _seed_checkpoint(baseline).id
        return dataclasses.replace(baseline, init=init), dataclasses.replace(candidate, init=init)

    def preparations(self, baseline: RunSpec, candidate: RunSpec) -> list[list[RunSpec]]:
        return [] if baseline.held_out else [[_seed_checkpoint(baseline)]]

    def smoke(self, run: RunSpec, steps: int) -> RunSpec:
        short = super().smoke(run, steps)
        return dataclasses.replace(short, flags={**run.flags, "steps": short.last_step})

    def resolve(self, run: RunSpec, workers: Workers) -> Callable[[], Settings]:
        answer = arms.resolving(run, workers)

        def as_trained() -> Settings:
            settings = answer()
            return {
                **{name: value for name, value in settings.items() if name not in _SET_FOR_EACH_RUN},
                "training.global_batch_size": str(arms.sequences_per_step(run, settings)),
                "world_size": str(run.world_size),
            }

        return as_trained

    def check_metric(self, name: str, run: RunSpec, settings: Settings) -> None:
        if not (name == metrics.VALIDATION_LOSS and run.held_out):
            super().check_metric(name, run, settings)

    def tokens_per_step(self, run: RunSpec, settings: Settings) -> float:
        return arms.sequences_per_step(run, settings) * int(settings["training.seq_len"])

    def fingerprint_group(self, run: RunSpec, kind: str) -> object:
        return (run.seed, arms.data_streams(run)) if kind == "data" else run.seed

    def blind_spots(self, baseline: RunSpec, candidate: RunSpec) -> list[str]:
        other_code = (
            "Both arms start from the baseline's seed checkpoint, so whatever the candidate's code changes "
            "in the initial weights was not tested."
        )
        is_other = baseline.code.digest != candidate.code.digest and not baseline.held_out
        return [other_code] * is_other

    def program(self, run: RunSpec, folder: ExperimentFolder, attempt: int, minutes: int | None) -> Program:
        options = {
            "device": run.device,
            "code": run.code.path,
            "run": folder.run(run.id).path,
            "attempt": attempt,
            "last-step": run.last_step,
            "pause-at": run.pause_at,
            "minutes": minutes,
            "data-streams": run.flags.get(arms.DATA_STREAMS) if run.takes_steps else None,
        }
        words = [f"--{name}={value}" for name, value in options.items() if value is not None]
        words += ["--", *_torchtitans_words(run, folder)]
        return Command(
            [sys.executable, "-P", "-u", "-m", "twinrun.harness.torchtitan", *words],
            run.env | ({"PYTHONPATH": path} if (path := commands.python_path(run, [])) else {}),
            [str(PACKAGES)],
            forked=call(harness.torchtitan.rank.train, words=words),
        )

    def shown(self, run: RunSpec, program: Program) -> str:
        assert isinstance(program, Command)
        return commands.as_typed(run, program)

    def prepare_attempt(self, run: RunSpec, folder: ExperimentFolder, workers: Workers | None) -> None:
        stored = folder.run(run.id)
        if assets_folder := _own_assets(run, folder):
            assets.write(assets_folder, parted=held_out.OWN_HELD_OUT in run.flags)
        if run.takes_steps:
            checkpoints.repair(stored.checkpoints, stored.unbroken_until())
        else:
            shutil.rmtree(stored.checkpoints, ignore_errors=True)

    def watch(self, run: RunSpec, folder: ExperimentFolder, attempt: int, workers: Workers | None) -> Watch:
        stored = folder.run(run.id)
        return TrainingWatch(run, stored, attempt) if run.takes_steps else SeedWatch(stored)

    def saved_step(self, folder: Path) -> int | None:
        return checkpoints.saved_step(folder)

    def can_load(self, folder: Path) -> bool:
        return checkpoints.saved_step(folder) is not None

    def files(self, run: RunSpec) -> Files:
        given = {name: Path(str(run.flags[name])) for name in _USERS_FILES if name in run.flags}
        package = Path(run.code.path, "torchtitan")
        variables = {**os.environ, **run.env}
        return Files(
            named={
                f"--{name}": sorted(files_under(path)) if path.is_dir() else [path]
                for name, path in given.items()
            },
            caches=[Path(variables[name]).expanduser() for name in _CACHES if variables.get(name)],
            is_in_id=lambda file: str(file).startswith((f"{package}/", f"{package}_recipes/")),
        )

    def relocated(self, run: RunSpec, snapshots: Path, beside_code: str) -> RunSpec:
        copy = snapshots / f"torchtitan-{run.code.digest}"
        return dataclasses.replace(run, code=dataclasses.replace(run.code, path=str(copy)))

    def copy_code(self, run: RunSpec, relocated: RunSpec) -> None:
        sources.copy(run.code, Path(relocated.code.path))


def _seed_checkpoint(baseline: RunSpec) -> RunSpec:
    return dataclasses.replace(baseline, purpose="init", replicate=0, init=None, world_size=1, nudged=False)


def _own_assets(run: RunSpec, folder: ExperimentFolder) -> Path | None:
    digest = run.flags.get(arms.OWN_TOKENIZER) or run.flags.get(arms.OWN_TEXT)
    return folder.data_cache / f"torchtitan-{digest}" if digest else None


def _torchtitans_words(run: RunSpec, folder: ExperimentFolder) -> list[str]:
    """Return torchtitan's arguments for a run. They are the same on a CPU and on GPUs."""
    stored, assets_folder = folder.run(run.id), _own_assets(run, folder)
    options = {
        "dump_folder": stored.outputs,
        "debug.seed": run.seed,
        "metrics.log_freq": 1,
        "checkpoint.folder": stored.checkpoints,
        "checkpoint.keep_latest_k": 2,
        # torchtitan loads it only where the run has no checkpoint of its own.
        "checkpoint.initial_load_path": run.init and checkpoints.of_step(folder.run(run.init).checkpoints, 0),
        arms.TOKENIZER: assets_folder / assets.TOKENIZER
        if assets_folder and arms.OWN_TOKENIZER in run.flags
        else None,
        arms.DATASET: assets_folder / assets.TEXT if assets_folder and arms.OWN_TEXT in run.flags else None,
    }
    if assets_folder and held_out.OWN_HELD_OUT in run.flags:
        options[arms.DATASET] = assets_folder / assets.TRAINING_PART
        options["validator.dataloader.dataset"] = "c4_test"
        options["validator.dataloader.dataset_path"] = assets_folder / assets.HELD_OUT_PART
    switches = ["--checkpoint.enable", *["--checkpoint.create_seed_checkpoint"] * (run.purpose == "init")]
    # Ours come first, since what follows a subcommand such as `activation-checkpoint:full` belongs to that.
    return [*switches, *(f"--{name}={value}" for name, value in options.items() if value), *run.words]
