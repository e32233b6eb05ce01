"""From typed configs to an experiment: every run that it may need, and its declared analysis."""

import dataclasses
import datetime
from collections.abc import Iterator, Sequence
from pathlib import Path

from twinrun.configs.compose import Composed
from twinrun.configs.schema import Config
from twinrun.errors import InputError
from twinrun.formats.spec import SHARDS, RunSpec, command_line
from twinrun.frameworks.megatron import shrink
from twinrun.frameworks.megatron.arms import flags, inputs, run_spec, sources, stand_ins, surroundings
from twinrun.frameworks.megatron.arms.run_spec import MOST_REPLICATES
from twinrun.frameworks.megatron.attempts import nudging
from twinrun.launch.plan import metrics, preparation
from twinrun.launch.plan.experiment import Analysis, Experiment, Mirror, PlannedComparison
from twinrun.launch.slurm import checks
from twinrun.secrets import scrub


def plan(composed: Composed, command: Sequence[str]) -> Experiment:
    sources.forget()
    shared = composed.shared
    checks.check(shared, composed.comparisons.values())
    comparisons = [each for name, config in composed.comparisons.items() for each in _passes(name, config)]
    planned = {each.name for each in comparisons}
    for name in (name for name, pair in composed.contrasts.items() if not planned >= set(pair)):
        raise InputError(f"The contrast `{name}` needs layouts that fit one pass each when they are shrunk.")
    return Experiment(
        name=composed.name,
        command=list(map(scrub, command)),
        launched_at=datetime.datetime.now(datetime.UTC).isoformat(),
        comparisons=comparisons,
        contrasts=composed.contrasts,
        mirror=Mirror(mode=shared.wandb, project=shared.wandb_project, entity=shared.wandb_entity),
    )


def first_runs(config: Config) -> tuple[RunSpec, RunSpec]:
    """The first replicate of the baseline and of the candidate."""
    return named_apart(*run_spec.arm_runs(config))


def named_apart(baseline: RunSpec, candidate: RunSpec) -> tuple[RunSpec, RunSpec]:
    if baseline.arm == candidate.arm:
        suffix = "again" if baseline.id == candidate.id else "changed"
        candidate = dataclasses.replace(candidate, arm=f"{candidate.arm}-{suffix}")
    return baseline, candidate


def _passes(name: str, config: Config) -> list[PlannedComparison]:
    """A shrunken recipe is one comparison for each pass over its kinds of parallelism."""
    if not shrink.is_wanted(config, default="false"):
        return [_comparison(name, config)]
    passes = shrink.passes(config)
    return [
        _comparison(f"{name} ({each.layout})" if len(passes) > 1 else name, each.config, each)
        for each in passes
    ]


def _comparison(name: str, config: Config, shrunken: shrink.Pass | None = None) -> PlannedComparison:
    baseline, candidate = first_runs(config)
    if shrunken:
        baseline, candidate = (
            surroundings.with_exact_vocabulary(
                dataclasses.replace(run, caveats=[shrunken.caveat, *run.caveats])
            )
            for run in (baseline, candidate)
        )
    is_deterministic = run_spec.reruns_are_equal(config, baseline.flags, candidate.flags)
    if is_deterministic and baseline.varied == "rounding" and not baseline.branch:
        baseline, candidate = nudging.nudged(baseline, candidate)
    changes = [f"Shrunk to {shrunken.layout}: {shrunken.changes}"] if shrunken else []
    # The default window is counted from 0, and a branch has no steps there.
    own_half = f"{(baseline.first_step + baseline.last_step) // 2 + 1}:{baseline.last_step}"
    analysis = Analysis(
        window=config.window or (own_half if baseline.branch else None),
        margin_pct=config.margin,
        metrics=metrics.declared(config),
        floor=config.floor and str(Path(config.floor).expanduser().resolve()),
        replicates=config.replicates,
        max_replicates=config.max_replicates or config.replicates,
    )
    pairs = [_pair(baseline, candidate, index) for index in range(analysis.max_replicates)]
    return PlannedComparison(
        name=name,
        baseline=[run for run, _ in pairs],
        candidate=[run for _, run in pairs],
        analysis=analysis,
        first_declared=analysis,
        notes=[*changes, *_notes(config, baseline, candidate)],
    )


def _pair(baseline: RunSpec, candidate: RunSpec, index: int) -> tuple[RunSpec, RunSpec]:
    def replicate(run: RunSpec, number: int) -> RunSpec:
        seed = flags.seed(run.flags) + (index if run.varied == "seed" else 0)
        return dataclasses.replace(run, replicate=number, flags={**run.flags, "seed": seed})

    # An arm against itself measures the noise, and needs runs of its own to do so.
    offset = MOST_REPLICATES if baseline.id == candidate.id else 0
    baseline, candidate = replicate(baseline, index), replicate(candidate, offset + index)
    if baseline.trainer == "builtin" or baseline.branch:
        return baseline, candidate
    init = preparation.init_job(baseline).id
    return dataclasses.replace(baseline, init=init), dataclasses.replace(candidate, init=init)


def _notes(config: Config, baseline: RunSpec, candidate: RunSpec) -> Iterator[str]:
    if candidate.script:
        yield f"Script: {candidate.script.name}"
        if candidate.script.name == inputs.BUNDLED_SCRIPT and "tokenizer-type" not in candidate.flags:
            yield (
                "That script cannot train without a tokenizer and data. Give yours, or try it with "
                "+flags.tokenizer-type=NullTokenizer +flags.vocab-size=256 +flags.mock-data=true."
            )
    if candidate.container:
        yield f"Container: {candidate.container.name}"
    if candidate.branch:
        yield f"Both arms branch from {candidate.branch.name}, which is only read."
    chosen, forced = flags.merged(config, config.arm), flags.forced(config, candidate.device)
    forced = stand_ins.still_forced(forced, candidate)
    if added := flags.without_unset(
        {name: value for name, value in forced.items() if chosen.get(name) != value}
    ):
        yield f"Forced on device={candidate.device}: {' '.join(command_line(added))}"
    if removed := [f"--{name}" for name in forced if name in chosen and name not in candidate.flags]:
        yield f"Removed on device={candidate.device}: {' '.join(removed)}"
    yield from candidate.caveats
    for run in (baseline, candidate):
        if run.pad_for_alignment is not None and SHARDS in run.flags:
            yield f"code.pad_for_alignment={run.pad_for_alignment} overrides Megatron's padding in {run.arm}."
    if "mock-data" in candidate.flags:
        yield "The arms train on Megatron's mock data, not on text."
    if run_spec.reruns_are_equal(config, baseline.flags, candidate.flags):
        equal = "These settings are deterministic: reruns would be bitwise equal and show no noise"
        if candidate.varied == "seed":
            yield f"{equal}, so each pair of runs gets its own seed (vary=seed) and is analysed as paired."
        elif not candidate.nudged:
            yield f"{equal}, which ends in `inconclusive` or `identical`. Add vary=seed for paired seeds."
