"""Plan and start the runs of a Megatron-Bridge recipe, with one shared init for both arms."""

import dataclasses
import math
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from twinrun.configs import metrics
from twinrun.configs.compose import quoted
from twinrun.configs.schema import Config
from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec, Settings, Values
from twinrun.formats.store import ExperimentFolder, RunFolder
from twinrun.frameworks import commands
from twinrun.frameworks.bridge import arms, sources, variants
from twinrun.frameworks.megatron import copies
from twinrun.frameworks.megatron.arms import sources as megatron_sources
from twinrun.frameworks.megatron.attempts import checkpoints
from twinrun.frameworks.protocol import ArmPair, Files, Trainer, Watch
from twinrun.processes import machine
from twinrun.processes.programs import PACKAGES, Command, Program, call, harness
from twinrun.processes.workers import Workers

# A NaN is a result: it is recorded, not raised.
_OBSERVED = {
    "ddp.check_for_nan_in_grad": False,
    "rerun_state_machine.check_for_nan_in_loss": False,
    "logger.log_interval": 1,
    "logger.tensorboard_dir": "null",
    "logger.wandb_project": "null",
}
# One step at a learning rate of 0 moves no weight.
_SAVING_THE_INIT = {
    **dict.fromkeys(("optimizer.lr", "optimizer.min_lr", "scheduler.lr_warmup_init"), 0.0),
    **dict.fromkeys(("checkpoint.save_optim", "checkpoint.save_rng"), False),
    "train.exit_interval": 1,
}


class BridgeTrainer(Trainer):
    name = "bridge"
    fingerprints = ("init",)
    can_pause = True

    def clear_caches(self) -> None:
        megatron_sources.forget()

    def arms(self, config: Config) -> list[ArmPair]:
        return arms.pairs(config)

    def variant(self, config: Config, values: tuple[Values, Values], workers: Workers) -> ArmPair:
        return variants.variant(config, values, workers)

    def replicate(self, arms: ArmPair, index: int, numbers: tuple[int, int]) -> tuple[RunSpec, RunSpec]:
        baseline, candidate = super().replicate(arms, index, numbers)
        if baseline.held_out:
            return baseline, candidate
        init = _shared_init(baseline).id
        return dataclasses.replace(baseline, init=init), dataclasses.replace(candidate, init=init)

    def preparations(self, baseline: RunSpec, candidate: RunSpec) -> list[list[RunSpec]]:
        return [] if baseline.held_out else [[_shared_init(baseline)]]

    def fingerprint_group(self, run: RunSpec, kind: str) -> object:
        return run.init

    def smoke(self, run: RunSpec, steps: int) -> RunSpec:
        short = super().smoke(run, steps)
        return dataclasses.replace(short, flags={**run.flags, "steps": short.last_step})

    def resolve(self, run: RunSpec, workers: Workers) -> Callable[[], Settings]:
        def as_trained() -> Settings:
            settings = arms.resolved(run, workers)
            portable = {key: value for key, value in settings.items() if not arms.is_a_place(key)}
            return {**portable, "world_size": str(run.world_size)}

        return as_trained

    def check_metric(self, name: str, run: RunSpec, settings: Settings) -> None:
        if name in metrics.OF_A_GPU and run.device != "cuda":
            raise InputError(f"metric={name} needs device=cuda. On a CPU it would say nothing of your job.")
        interval, batches = (settings[f"validation.eval_{key}"] for key in ("interval", "iters"))
        evaluates_at_end = batches != "0" and interval.isdecimal() and run.last_step % int(interval) == 0
        if name == metrics.VALIDATION_LOSS and not evaluates_at_end:
            raise InputError(
                f"metric={name} needs an evaluation at the last step, {run.last_step}. Give a "
                "validation.eval_interval that divides it, and validation.eval_iters above 0."
            )

    def tokens_per_step(self, run: RunSpec, settings: Settings) -> float:
        return int(settings["train.global_batch_size"]) * int(settings["dataset.seq_length"])

    def blind_spots(self, baseline: RunSpec, candidate: RunSpec) -> list[str]:
        ours, theirs = (run.identity() for run in (baseline, candidate))
        other_code = (
            "Both arms start from the baseline's init, so whatever the candidate's code changes in the "
            "initial weights was not tested."
        )
        return (
            []
            if baseline.held_out
            else [other_code] * any(ours[key] != theirs[key] for key in ("code", "script"))
        )

    def program(self, run: RunSpec, folder: ExperimentFolder, attempt: int, minutes: int | None) -> Program:
        words = [
            f"--device={run.device}",
            f"--code={run.code.path}",
            *(f"--folder={path}" for path in arms.folders(run)),
            f"--cache={machine.cache()}",
            f"--run={folder.run(run.id).path}",
            f"--attempt={attempt}",
            "--",
            *run.words,
            *(f"{key}={value}" for key, value in _own_settings(run, folder, minutes).items()),
        ]
        return Command(
            [sys.executable, "-P", "-u", "-m", "twinrun.harness.megatron.bridge", *words],
            run.env | ({"PYTHONPATH": path} if (path := commands.python_path(run, [])) else {}),
            [str(PACKAGES)],
            forked=call(harness.megatron.bridge.rank.train, folders=arms.folders(run), words=words),
        )

    def shown(self, run: RunSpec, program: Program) -> str:
        assert isinstance(program, Command)
        return commands.as_typed(run, program)

    def prepare_attempt(self, run: RunSpec, folder: ExperimentFolder, workers: Workers | None) -> None:
        stored = folder.run(run.id)
        if run.takes_steps:
            checkpoints.repair(stored.checkpoints, stored.unbroken_until())
        else:
            shutil.rmtree(stored.checkpoints, ignore_errors=True)

    def watch(self, run: RunSpec, folder: ExperimentFolder, attempt: int, workers: Workers | None) -> Watch:
        return _BridgeWatch(run, folder.run(run.id), attempt)

    def versions(self, run: RunSpec) -> dict[str, str]:
        assert run.script
        return {"megatron": run.code.name, "bridge": run.script.name}

    def saved_step(self, folder: Path) -> int | None:
        return checkpoints.saved_step(folder)

    def can_load(self, folder: Path) -> bool:
        return checkpoints.last_is_whole(folder)

    def files(self, run: RunSpec) -> Files:
        covered = (f"{run.code.path}/megatron/", f"{arms.folders(run)[0]}/megatron/bridge/", *run.inputs)
        return Files(
            is_in_id=lambda file: str(file).startswith((*covered, f"{machine.cache()}/helpers")),
            others=[path if path.is_dir() else path.parent for path in map(Path, run.inputs)],
        )

    def relocated(self, run: RunSpec, snapshots: Path, beside_code: str) -> RunSpec:
        assert run.script
        megatron = copies.relocated(dataclasses.replace(run, script=None), snapshots, beside_code)
        bridge = dataclasses.replace(run.script, path=str(snapshots / f"bridge-{run.script.digest}"))
        return dataclasses.replace(megatron, script=bridge)

    def copy_code(self, run: RunSpec, relocated: RunSpec) -> None:
        assert run.script and relocated.script
        copies.copy_code(dataclasses.replace(run, script=None), relocated)
        sources.copy(run.script, Path(relocated.script.path))


class _BridgeWatch(Watch):
    """The ranks record their own steps, so what is left is to say how they ended."""

    def __init__(self, run: RunSpec, stored: RunFolder, attempt: int) -> None:
        self._run, self._stored, self._attempt = run, stored, attempt
        self.is_already_trained = run.takes_steps and stored.unbroken_until() >= run.last_step

    def follow(self) -> int:
        reached = self._stored.last_step(self._attempt)
        checkpoints.prune(self._stored.checkpoints, reached)
        last = self._stored.last_row(self._attempt)
        self.should_stop = not math.isfinite(last.get("loss", 0))
        return reached

    def on_exit(self, *, succeeded: bool) -> str | None:
        stored = self._stored
        if self._run.purpose == "init":
            if succeeded and checkpoints.saved_step(stored.checkpoints) is None:
                return "it ended without an error, and saved no checkpoint"
            if succeeded:
                stored.update(state="finished")
        elif not all(math.isfinite(row.get("loss", 0)) for row in stored.metrics()):
            stored.update(state="diverged")
        elif succeeded and stored.unbroken_until() >= self._run.last_step:
            stored.update(state="finished")
        checkpoints.prune(stored.checkpoints, stored.last_step())
        return None


def _shared_init(baseline: RunSpec) -> RunSpec:
    return dataclasses.replace(baseline, purpose="init", replicate=0, init=None, nudged=False)


def _own_settings(run: RunSpec, folder: ExperimentFolder, minutes: int | None) -> dict[str, object]:
    """Return the overrides that say where a run starts, where it stops and what it writes."""
    saved = _quoted(folder.run(run.id).checkpoints)
    settings: dict[str, object] = {
        **_OBSERVED,
        "rng.seed": run.seed,
        "dataset.random_seed": run.seed,
        "dataset.path_to_cache": _quoted(commands.data_cache(run, folder)),
        "checkpoint.save": saved,
        "checkpoint.load": saved,
        # Bridge loads it only where the run has no checkpoint of its own.
        "checkpoint.pretrained_checkpoint": _quoted(folder.run(run.init).checkpoints) if run.init else "null",
        # Bridge saves and exits at the next multiple of this, and its schedule does not change.
        "train.exit_interval": run.next_stop,
        "train.exit_duration_in_mins": minutes or "null",
    }
    if run.purpose == "record" and arms.OTHER_MASKS in run.flags:
        settings |= dict.fromkeys(arms.DROPOUT, 0.0)
    return settings | (_SAVING_THE_INIT if run.purpose == "init" else {})


def _quoted(path: Path) -> str:
    return quoted(str(path))
