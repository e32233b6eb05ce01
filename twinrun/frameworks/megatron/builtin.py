"""`trainer=builtin`: twinrun's own loop around Megatron's model and optimizer."""

import dataclasses
import shlex
from collections.abc import Mapping

from twinrun.configs import metrics
from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec, Settings, command_line
from twinrun.formats.store import ExperimentFolder
from twinrun.frameworks.commands import as_typed, with_witness
from twinrun.frameworks.megatron.arms import matching, parallelism
from twinrun.frameworks.megatron.attempts import commands
from twinrun.frameworks.megatron.attempts.watches import BuiltinWatch, PreflightWatch
from twinrun.frameworks.megatron.common import RESOLVE_SECONDS, MegatronTrainer
from twinrun.frameworks.protocol import Watch
from twinrun.processes.programs import Command, Program, call, call_in_ranks, harness
from twinrun.processes.workers import Workers

# It draws these layouts' weights in another order, or rounds them in another way.
_NEED_A_SHARED_INIT = (
    *("pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size", "expert_model_parallel_size"),
    *("fp16", "fp8_param_gather", "fp4_param_gather"),
)


class BuiltinTrainer(MegatronTrainer):
    name = "builtin"
    is_recorded = False

    def check_pair(
        self, baseline: RunSpec, candidate: RunSpec, settings: Mapping[str, Settings], workers: Workers
    ) -> None:
        _refuse_ignored_flags(baseline, candidate, workers)
        if baseline.held_out:
            return
        resolved = settings[baseline.id], settings[candidate.id]
        matching.check_data(*resolved)
        matching.check_shape(*resolved)
        for name in matching.differing(_NEED_A_SHARED_INIT, *resolved):
            raise InputError(
                f"the built-in trainer cannot start arms that differ in {name} from the same weights. "
                "Use trainer=megatron, which saves one init for both."
            )

    def check_metric(self, name: str, run: RunSpec, settings: Settings) -> None:
        super().check_metric(name, run, settings)
        if name == metrics.VALIDATION_LOSS and not run.held_out:
            raise InputError(f"metric={name} needs trainer=megatron, shrink=true or ablation=true.")

    def why_untested(self, baseline: RunSpec, candidate: RunSpec) -> str | None:
        is_sharded = candidate.ranks == "emulated" and baseline.world_size != candidate.world_size
        if not is_sharded or "muon" in (baseline.flags.get("optimizer"), candidate.flags.get("optimizer")):
            return None
        return (
            "Without Muon, emulated ranks run almost none of a layout's own code, so this comparison could "
            "not have found a fault in the layout. Use ranks=real with a small layout, such as arm=gtp2."
        )

    def blind_spots(self, baseline: RunSpec, candidate: RunSpec) -> list[str]:
        return [reason] if (reason := self.why_untested(baseline, candidate)) else []

    def program(self, run: RunSpec, folder: ExperimentFolder, attempt: int, minutes: int | None) -> Program:
        if run.purpose == "preflight":
            return with_witness(commands.preflight_command(run, folder))
        stored, limit = str(folder.run(run.id).path), commands.time_limit(minutes)
        return call_in_ranks(harness.megatron.train.train, folder=stored, attempt=attempt, more_flags=limit)

    def shown(self, run: RunSpec, program: Program) -> str:
        if isinstance(program, Command):
            return as_typed(run, program)
        return f"built-in trainer: {shlex.join(command_line(run.flags))}"

    def watch(self, run: RunSpec, folder: ExperimentFolder, attempt: int, workers: Workers | None) -> Watch:
        stored = folder.run(run.id)
        return PreflightWatch(stored) if run.purpose == "preflight" else BuiltinWatch(stored, attempt)


def _refuse_ignored_flags(baseline: RunSpec, candidate: RunSpec, workers: Workers) -> None:
    """Refuse arms that differ in a flag on which the built-in trainer does not act.

    The built-in loop would train two such arms alike, and call them equivalent.
    """
    others = {
        name: baseline.flags.get(name)
        for name in baseline.flags | candidate.flags
        if baseline.flags.get(name) != candidate.flags.get(name)
        and not (name == "micro-batch-size" or parallelism.goes_with_any(name))
    }
    if not others:
        return
    asking = call(
        harness.megatron.effective_flags.find_ignored_flags,
        flags=candidate.flags,
        world_size=candidate.world_size,
        others=others,
    )
    if ignored := workers.start(dataclasses.replace(candidate, device="cpu"), asking).result(RESOLVE_SECONDS):
        raise InputError(
            f"the arms differ in {', '.join(f'--{name}' for name in ignored)}, on which the built-in trainer "
            "does not act. Use trainer=megatron or shrink=true, which run Megatron's own loop."
        )
