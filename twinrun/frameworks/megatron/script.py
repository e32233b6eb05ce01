"""`trainer=megatron`: a training script that calls Megatron's own `pretrain()`."""

import dataclasses
from collections.abc import Mapping, Sequence

from twinrun.configs import metrics
from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec, Settings
from twinrun.formats.store import ExperimentFolder
from twinrun.frameworks.commands import as_typed, with_witness
from twinrun.frameworks.megatron.arms import inputs, matching, sources
from twinrun.frameworks.megatron.attempts import checkpoints, commands, preparation
from twinrun.frameworks.megatron.attempts.script_outcome import ScriptWatch, data_fingerprint
from twinrun.frameworks.megatron.attempts.transcript import Transcript
from twinrun.frameworks.megatron.attempts.watches import PreflightWatch
from twinrun.frameworks.megatron.common import MegatronTrainer
from twinrun.frameworks.protocol import ArmPair, Watch
from twinrun.processes.programs import Call, Program, call_in_ranks, harness
from twinrun.processes.workers import Workers

# The shared init would cancel these in silence.
_DECIDE_THE_INIT = ("init_method_std", "embedding_init_method_std", "init_method_xavier_uniform")


class ScriptTrainer(MegatronTrainer):
    name = "megatron"

    def replicate(self, arms: ArmPair, index: int, numbers: tuple[int, int]) -> tuple[RunSpec, RunSpec]:
        baseline, candidate = super().replicate(arms, index, numbers)
        if baseline.branch or baseline.held_out:
            return baseline, candidate
        init = preparation.init(baseline).id
        return dataclasses.replace(baseline, init=init), dataclasses.replace(candidate, init=init)

    def preparations(self, baseline: RunSpec, candidate: RunSpec) -> list[list[RunSpec]]:
        if baseline.held_out:
            return super().preparations(baseline, candidate)
        builds_cache = any(flag in baseline.flags for flag in (*inputs.DATASET_FLAGS, *inputs.FILE_FLAGS))
        inits = [preparation.init(baseline)] if baseline.init or builds_cache else []
        checks = [preparation.check(baseline), preparation.check(candidate)]
        return [*super().preparations(baseline, candidate), inits, checks]

    def fingerprint_run(self, run: RunSpec) -> RunSpec | None:
        return None if run.held_out else preparation.check(run)

    def data_fingerprint(self, run: RunSpec, rows: Sequence[Mapping[str, float]]) -> str:
        return data_fingerprint(run, rows)

    def check_pair(
        self, baseline: RunSpec, candidate: RunSpec, settings: Mapping[str, Settings], workers: Workers
    ) -> None:
        if baseline.held_out:
            return
        resolved = settings[baseline.id], settings[candidate.id]
        matching.check_data(*resolved)
        matching.check_shape(*resolved)
        matching.check_equal("init", _DECIDE_THE_INIT, *resolved)

    def check_metric(self, name: str, run: RunSpec, settings: Settings) -> None:
        super().check_metric(name, run, settings)
        interval = int(settings["eval_interval"]) if settings.get("eval_interval", "").isdecimal() else 0
        evaluates_at_end = settings.get("eval_iters") != "0" and interval and run.last_step % interval == 0
        if name == metrics.VALIDATION_LOSS and not evaluates_at_end:
            raise InputError(
                f"metric={name} needs an evaluation at the last step, {run.last_step}. Add "
                "+flags.eval-iters=N, and a +flags.eval-interval that divides the number of steps."
            )

    def program(self, run: RunSpec, folder: ExperimentFolder, attempt: int, minutes: int | None) -> Program:
        if run.purpose == "preflight":
            return with_witness(commands.preflight_command(run, folder))
        flags = {**commands.script_flags(run, folder, attempt), **commands.time_limit(minutes)}
        if run.device == "cpu":
            return call_in_ranks(harness.megatron.script_rank.train, flags=flags, cache=str(sources.cache()))
        return with_witness(commands.script_command(run, flags))

    def shown(self, run: RunSpec, program: Program) -> str:
        if isinstance(program, Call):
            program = commands.script_command(run, program.arguments["flags"])
        return as_typed(run, program)

    def prepare_attempt(self, run: RunSpec, folder: ExperimentFolder, workers: Workers | None) -> None:
        stored = folder.run(run.id)
        if run.takes_steps and (earlier := stored.attempts()):
            # A supervisor that was killed may not have copied all that its ranks printed.
            Transcript(run, stored, earlier[-1]).catch_up(is_over=True)
        super().prepare_attempt(run, folder, workers)
        check = self.fingerprint_run(run)
        if check and run.purpose == "train" and checkpoints.saved_step(stored.checkpoints) is None:
            stored.update(fingerprints=folder.run(check.id).manifest().fingerprints)

    def watch(self, run: RunSpec, folder: ExperimentFolder, attempt: int, workers: Workers | None) -> Watch:
        if run.purpose == "preflight":
            return PreflightWatch(folder.run(run.id))
        return ScriptWatch(run, folder, attempt, workers)
