"""What the two Megatron trainers share: Megatron's flags, its checkpoints and its files."""

import dataclasses
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from twinrun.configs import metrics
from twinrun.configs.schema import Config
from twinrun.errors import InputError, RunFailedError
from twinrun.formats.audit import Audit
from twinrun.formats.diff import Diff
from twinrun.formats.spec import ModelSize, RunSpec, Settings, Values
from twinrun.formats.store import ExperimentFolder, RunFolder
from twinrun.frameworks.megatron import copies
from twinrun.frameworks.megatron.arms import batch_schedule, flags, inputs, pairs, sources, variants
from twinrun.frameworks.megatron.attempts import checkpoints, preparation
from twinrun.frameworks.megatron.probes import audit, diff, diff_plan, model_size, portable
from twinrun.frameworks.protocol import ArmPair, Auditing, Files, LiveDiffing, Trainer
from twinrun.processes.programs import call, harness
from twinrun.processes.workers import Workers

RESOLVE_SECONDS = 600

_log = logging.getLogger(__name__)


class MegatronTrainer(Trainer, Auditing, LiveDiffing):
    fingerprints = ("init", "data")
    can_pause = True

    def clear_caches(self) -> None:
        sources.forget()

    def arms(self, config: Config) -> list[ArmPair]:
        return pairs.pairs(config)

    def variant(self, config: Config, values: tuple[Values, Values], workers: Workers) -> ArmPair:
        return variants.variant(config, values)

    def model_sizes(self, runs: list[RunSpec], workers: Workers) -> dict[str, ModelSize]:
        return model_size.model_sizes(runs, workers)

    def preparations(self, baseline: RunSpec, candidate: RunSpec) -> list[list[RunSpec]]:
        return [[preparation.preflight(run) for run in (baseline, candidate) if run.device == "cuda"]]

    def smoke(self, run: RunSpec, steps: int) -> RunSpec:
        short = super().smoke(run, steps)
        return dataclasses.replace(short, flags={**run.flags, "exit-interval": short.last_step})

    def resolve(self, run: RunSpec, workers: Workers) -> Callable[[], Settings]:
        # A cluster's login node has no GPU.
        task = workers.start_without_a_gpu(run, call(harness.megatron.preflight.resolve, spec=run.to_json()))

        def answer() -> Settings:
            try:
                return dict(task.result(RESOLVE_SECONDS))
            except RunFailedError as error:
                raise InputError(f"Megatron could not resolve its flags: {error}") from None

        return answer

    def check_metric(self, name: str, run: RunSpec, settings: Settings) -> None:
        if name in metrics.OF_A_GPU and run.device != "cuda":
            raise InputError(f"metric={name} needs device=cuda. On a CPU it would say nothing of your job.")

    def tokens_per_step(self, run: RunSpec, settings: Settings) -> float:
        batch = float(settings["global_batch_size"])
        if batch_schedule.FLAG in run.flags:
            batch = flags.schedule(run.flags).samples_in(run.last_step) / run.last_step
        return batch * int(settings["seq_length"])

    def prepare_attempt(self, run: RunSpec, folder: ExperimentFolder, workers: Workers | None) -> None:
        if run.takes_steps:
            _repair_checkpoints(run, folder.run(run.id))
        else:
            shutil.rmtree(folder.run(run.id).checkpoints, ignore_errors=True)

    def audit(self, config: Config, workers: Workers) -> Audit:
        return audit.audit_runs(workers, *portable.arms_to_audit(config))

    def audit_planned(self, baseline: RunSpec, candidate: RunSpec, workers: Workers) -> Audit:
        return audit.audit_before_training(workers, baseline, candidate)

    def diff(self, config: Config, workers: Workers) -> Diff:
        return diff.live_diff(config, workers)

    def diff_runs(self, config: Config) -> list[RunSpec]:
        return portable.arms_to_audit(config)

    def smaller_layouts(self, config: Config) -> Iterator[list[str]]:
        return diff_plan.overrides_without_each_parallelism(config)

    def versions(self, run: RunSpec) -> dict[str, str]:
        return {"megatron": run.code.name}

    def saved_step(self, folder: Path) -> int | None:
        return checkpoints.saved_step(folder)

    def can_load(self, folder: Path) -> bool:
        return checkpoints.last_is_whole(folder)

    def files(self, run: RunSpec) -> Files:
        megatron, helpers = Path(run.code.path, "megatron"), f"{sources.cache()}/helpers"

        def is_in_id(file: Path) -> bool:
            # The dataset helpers are compiled from sources that the id covers.
            if file.is_relative_to(megatron):
                return file.suffix in sources.SOURCE_SUFFIXES or file.name.startswith("helpers_cpp")
            return str(file).startswith(helpers)

        folders = (str(value) for flag, value in run.flags.items() if flag.endswith(("-dir", "-path")))
        return Files(
            named={f"--{flag}": files for flag, files in inputs.named_files(run).items()},
            caches=inputs.cache_folders(run),
            libraries={"megatron": megatron},
            scripts={"script": Path(run.script.path).parent} if run.script else {},
            is_in_id=is_in_id,
            others=[Path(folder).absolute() for folder in folders if os.path.isdir(folder)],  # noqa: PTH112
        )

    def digest_beside_code(self, run: RunSpec) -> str:
        return copies.digest_beside_code(run)

    def relocated(self, run: RunSpec, snapshots: Path, beside_code: str) -> RunSpec:
        return copies.relocated(run, snapshots, beside_code)

    def copy_code(self, run: RunSpec, relocated: RunSpec) -> None:
        copies.copy_code(run, relocated)


def _repair_checkpoints(run: RunSpec, stored: RunFolder) -> None:
    folder = stored.checkpoints
    saved = checkpoints.saved_step(folder) or 0
    checkpoints.repair(folder, stored.unbroken_until())
    if stored.manifest().doubted_step not in (None, (checkpoints.saved_step(folder) or 0) + 1):
        stored.update(doubted_step=None)
    if saved > (resumed_at := checkpoints.saved_step(folder) or run.first_step):
        _log.warning(
            f"warning: {run.name} ({run.id}) had saved step {saved}, and that or the steps before it are "
            f"damaged or gone. It trains again from step {resumed_at}."
        )
