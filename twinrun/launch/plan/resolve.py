"""Have each arm's own Megatron check and resolve its flags, before any run starts."""

import dataclasses

from twinrun.errors import InputError, RunFailedError
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder
from twinrun.frameworks.megatron.arms import parallelism
from twinrun.frameworks.megatron.arms.run_spec import about
from twinrun.launch.plan.experiment import Experiment
from twinrun.processes.workers import Task, Workers
from twinrun.secrets import without_secrets

Settings = dict[str, str]

_RESOLVE_SECONDS = 600
_AT_ONCE = 4


def resolve(experiment: Experiment, folder: ExperimentFolder, workers: Workers) -> dict[str, Settings]:
    """The resolved settings of every run, by its id. An arm that has run before is not asked again."""
    arms = [arm for each in experiment.comparisons for arm in (each.baseline, each.candidate)]
    firsts = {arm[0].id: arm[0] for arm in arms}
    known = {id_: folder.run(id_).manifest().settings for id_ in firsts if folder.run(id_).exists()}
    new = [run for run in firsts.values() if run.id not in known]
    for start in range(0, len(new), _AT_ONCE):
        asked = [(run, _ask(run, workers)) for run in new[start : start + _AT_ONCE]]
        known |= {run.id: _answer(run, task) for run, task in asked}
    for each in experiment.comparisons:
        _refuse_ignored_flags(each.baseline[0], each.candidate[0], workers)
    return {run.id: {**known[arm[0].id], **_own_settings(run)} for arm in arms for run in arm}


def _refuse_ignored_flags(baseline: RunSpec, candidate: RunSpec, workers: Workers) -> None:
    """The built-in loop would train two such arms alike, and call them equivalent."""
    others = {
        name: baseline.flags.get(name)
        for name in baseline.flags | candidate.flags
        if baseline.flags.get(name) != candidate.flags.get(name)
        and not (name == "micro-batch-size" or parallelism.goes_with_any(name))
    }
    if candidate.trainer != "builtin" or not others:
        return
    request = {"flags": candidate.flags, "world_size": candidate.world_size, "others": others}
    on_cpu = dataclasses.replace(candidate, device="cpu")
    task = workers.start(on_cpu, "twinrun.harness.megatron.honoured:ignored", request)
    if ignored := task.result(_RESOLVE_SECONDS):
        raise InputError(
            f"The arms differ in {', '.join(f'--{name}' for name in ignored)}, on which the built-in trainer "
            "does not act. Use trainer=megatron or shrink=true, which run Megatron's own loop."
        )


def _ask(run: RunSpec, workers: Workers) -> Task:
    # A cluster's login node has none.
    return workers.start_without_a_gpu(run, "twinrun.harness.preflight:resolve", {"spec": run.to_json()})


def _answer(run: RunSpec, task: Task) -> Settings:
    with about(run.arm):
        try:
            return without_secrets(task.result(_RESOLVE_SECONDS))
        except RunFailedError as error:
            raise InputError(f"Megatron could not resolve its flags: {error}") from None


def _own_settings(run: RunSpec) -> Settings:
    """What an arm can change beside Megatron's flags, and what its replicates can."""
    return {
        "seed": str(run.flags["seed"]),
        "code": f"{run.code.name} ({run.code.digest[:8]})",
        "code.pad_for_alignment": str(run.pad_for_alignment),
        **({"script": f"{run.script.name} ({run.script.digest[:8]})"} if run.script else {}),
        **{f"env.{name}": value for name, value in run.variables.items()},
    }
