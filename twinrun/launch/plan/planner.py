"""From typed configs to an experiment: every run that it may need, and its declared analysis."""

import datetime
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from twinrun.configs import ablations, metrics
from twinrun.configs.compose import Composed
from twinrun.configs.schema import MOST_REPLICATES, Arm, Config
from twinrun.errors import InputError, about_arm
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import floor_file
from twinrun.frameworks.protocol import ArmPair
from twinrun.frameworks.trainers import TRAINERS, trainer_named, trainer_of
from twinrun.launch.plan import early_looks
from twinrun.launch.plan.experiment import Analysis, Experiment, PlannedComparison, WandbProject
from twinrun.launch.plan.tuning import plan_tuning
from twinrun.processes.workers import Workers, started
from twinrun.secrets import scrub

_RECORDED_PAIRS = 3


def plan(composed: Composed, command: Sequence[str]) -> Experiment:
    shared, comparisons = composed.shared, list[PlannedComparison]()
    early_looks.check_launch(composed)
    for trainer in TRAINERS:
        trainer.clear_caches()
    with started(None) as workers:
        for name, config in composed.comparisons.items():
            comparisons += _comparisons(name, _with_sized_names(config), workers)
    planned = {comparison.name for comparison in comparisons}
    for name in (name for name, pair in composed.contrasts.items() if not planned >= set(pair)):
        raise InputError(f"The contrast `{name}` needs layouts that fit one pass each when they are shrunk.")
    return Experiment(
        name=composed.name,
        command=list(map(scrub, command)),
        launched_at=datetime.datetime.now(datetime.UTC).isoformat(),
        comparisons=comparisons,
        contrasts=composed.contrasts,
        mirror=WandbProject(mode=shared.wandb, project=shared.wandb_project, entity=shared.wandb_entity),
    )


def _with_sized_names(config: Config) -> Config:
    """Tell the runs of one size from those of another in every message."""
    if config.size is None:
        return config
    baseline, candidate = (
        replace(arm, name=f"{config.size}-{arm.name}") for arm in (config.baseline, config.arm)
    )
    return replace(config, baseline=baseline, arm=candidate)


def _comparisons(name: str, config: Config, workers: Workers) -> list[PlannedComparison]:
    trainer = trainer_named(config.trainer.name)
    if ablations.is_tuned(config):
        if config.arm.resume_at or config.baseline.resume_at:
            raise InputError("resume_at asks whether two arms are the same run. Leave `tune` out.")
        arms, tuning = plan_tuning(config, workers)
        planned = replace(_comparison(name, config, arms), tuning=tuning)
        return [planned.at(tuning.baseline.points[0], tuning.candidate.points[0])]
    pairs = [trainer.variant(config, ({}, {}), workers)] if config.ablation else trainer.arms(config)
    return [_comparison(f"{name} ({arms.label})" if len(pairs) > 1 else name, config, arms) for arms in pairs]


def _resuming(run: RunSpec, arm: Arm) -> RunSpec:
    """Have a run stop and resume where its arm asks for that."""
    if arm.resume_at is None:
        if arm.resume_args:
            raise InputError(f"Arm {arm.name} has resume_args, and never resumes. Add its resume_at=STEP.")
        return run
    if not run.first_step < arm.resume_at < run.last_step:
        raise InputError(
            f"resume_at must lie between steps {run.first_step} and {run.last_step}, not at {arm.resume_at}."
        )
    with about_arm(arm.name):
        return trainer_of(run).resuming(run, arm.resume_at, arm.resume_args)


def _comparison(name: str, config: Config, arms: ArmPair) -> PlannedComparison:
    arms = replace(
        arms,
        baseline=_resuming(arms.baseline, config.baseline),
        candidate=_resuming(arms.candidate, config.arm),
    )
    baseline = arms.baseline
    # The default window is counted from 0, and a branch has no steps there.
    own_half = f"{(baseline.first_step + baseline.last_step) // 2 + 1}:{baseline.last_step}"
    looks, on_the_looks = early_looks.declared(config, baseline)
    on_the_held_out = [f"Both arms are judged on {baseline.held_out.name}."] if baseline.held_out else []
    analysis = Analysis(
        window=config.window or (own_half if baseline.branch else None),
        margin_pct=config.margin,
        metrics=metrics.declared(config),
        floor=config.floor and str(floor_file(Path(config.floor).expanduser().resolve())),
        replicates=config.replicates,
        max_replicates=config.max_replicates or config.replicates,
        early_looks=looks,
    )
    # An arm against itself measures the noise, and needs runs of its own to do so.
    offset = MOST_REPLICATES if baseline.id == arms.candidate.id else 0
    pairs = [
        trainer_of(baseline).replicate(arms, index, (index, offset + index))
        for index in range(analysis.max_replicates)
    ]
    if config.record:
        if baseline.ranks == "emulated":
            raise InputError("record needs ranks=real. For emulated ranks, use `twinrun diff`.")
        # Where only rounding varies, further runs of the baseline give the tolerances.
        recorded = _RECORDED_PAIRS if baseline.varied == "rounding" else 1
        pairs[:recorded] = [
            (replace(ours, recorded_steps=config.record), replace(theirs, recorded_steps=config.record))
            for ours, theirs in pairs[:recorded]
        ]
    return PlannedComparison(
        name=name,
        baseline=[run for run, _ in pairs],
        candidate=[run for _, run in pairs],
        analysis=analysis,
        first_declared=analysis,
        notes=[*arms.notes, *on_the_looks, *on_the_held_out],
        size=config.size,
    )
