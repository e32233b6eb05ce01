"""From typed configs to the runs that they need."""

import contextlib
import dataclasses
import datetime
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, cast

from twinrun.configs.schema import Arm, Code, Config
from twinrun.errors import InputError
from twinrun.launch import flags, machine, sources
from twinrun.launch.compose import Composed
from twinrun.launch.experiment import Analysis, Experiment, PlannedComparison
from twinrun.secrets import scrub
from twinrun.spec import Device, RunSpec

MOST_REPLICATES = 1000


def plan(composed: Composed, command: Sequence[str]) -> Experiment:
    sources.forget()
    comparisons = [_comparison(name, config) for name, config in composed.comparisons.items()]
    return Experiment(
        name=composed.name,
        command=list(map(scrub, command)),
        launched_at=datetime.datetime.now(datetime.UTC).isoformat(),
        comparisons=comparisons,
        contrasts=composed.contrasts,
    )


def first_runs(config: Config) -> tuple[RunSpec, RunSpec]:
    """The first replicate of the baseline and of the candidate."""
    _check(config)
    arms = (config.baseline, config.arm)
    needed = []
    for arm in arms:
        with about(arm.name):
            needed.append(flags.fewest_ranks(flags.merged(config, arm)))
    # GTP ranks each take their own data, so real arms share a world size. An emulated arm has no use for
    # ranks beyond its own layout, which lets comparisons of several layouts share one baseline.
    world_sizes = needed if config.ranks == "emulated" else [config.world_size or math.lcm(*needed)] * 2
    baseline, candidate = (_run(config, arm, size) for arm, size in zip(arms, world_sizes, strict=True))
    if baseline.arm == candidate.arm:
        suffix = "again" if baseline.id == candidate.id else "changed"
        candidate = dataclasses.replace(candidate, arm=f"{candidate.arm}-{suffix}")
    return baseline, candidate


@contextlib.contextmanager
def about(arm: str) -> Iterator[None]:
    """Name the arm in an error."""
    try:
        yield
    except InputError as error:
        raise InputError(f"Arm {arm}: {error}") from None


def _comparison(name: str, config: Config) -> PlannedComparison:
    baseline, candidate = first_runs(config)
    analysis = Analysis(
        window=config.window,
        margin_pct=config.margin,
        floor=config.floor and str(Path(config.floor).expanduser().resolve()),
        replicates=config.replicates,
        max_replicates=config.max_replicates or config.replicates,
    )
    # An arm against itself measures the noise, and needs runs of its own to do so.
    first = MOST_REPLICATES if baseline.id == candidate.id else 0
    return PlannedComparison(
        name=name,
        baseline=[_replicate(baseline, index, 0) for index in range(analysis.max_replicates)],
        candidate=[_replicate(candidate, index, first) for index in range(analysis.max_replicates)],
        analysis=analysis,
        first_declared=analysis,
    )


def _replicate(run: RunSpec, index: int, first: int) -> RunSpec:
    seed = flags.seed(run.flags) + (index if run.varied == "seed" else 0)
    return dataclasses.replace(run, replicate=first + index, flags={**run.flags, "seed": seed})


def _run(config: Config, arm: Arm, world_size: int) -> RunSpec:
    versions = sources.package_versions()
    code = _code(config.code, arm.code)
    with about(arm.name):
        return RunSpec(
            arm=arm.name,
            replicate=0,
            flags=flags.with_micro_batch(flags.merged(config, arm), world_size),
            env=flags.environment(arm),
            trainer="builtin",
            ranks=cast(Literal["real", "emulated"], config.ranks),
            device=_device(config),
            world_size=world_size,
            varied=cast(Literal["rounding", "seed"], config.vary),
            code=sources.megatron(code),
            pad_for_alignment=code.pad_for_alignment,
            data=sources.text(config.data.path),
            versions=versions,
            checkpoint_every=config.checkpoint_every,
        )


def _code(shared: Code, own: Code) -> Code:
    if own.release or own.path:
        return own
    return (
        shared
        if own.pad_for_alignment is None
        else dataclasses.replace(shared, pad_for_alignment=own.pad_for_alignment)
    )


def _device(config: Config) -> Device:
    if config.device is None:
        return "cuda" if config.ranks == "real" and machine.gpus() else "cpu"
    return cast(Device, config.device)


def _check(config: Config) -> None:
    choices = {
        "ranks": (config.ranks, ("real", "emulated")),
        "vary": (config.vary, ("rounding", "seed")),
        "device": (config.device or "cpu", ("cpu", "cuda")),
        "trainer.name": (config.trainer.name, ("builtin",)),
    }
    for key, (value, allowed) in choices.items():
        if value not in allowed:
            raise InputError(f"{key} must be {' or '.join(allowed)}, not {value!r}.")
    for key in ("steps", "seed", "world_size", "checkpoint_every", "replicates", "max_replicates"):
        if (number := getattr(config, key)) is not None and number < 1:
            raise InputError(f"{key} must be 1 or more, not {number}.")
    if not config.replicates <= (config.max_replicates or config.replicates) <= MOST_REPLICATES:
        raise InputError(f"Keep replicates <= max_replicates <= {MOST_REPLICATES}.")
    if config.ranks == "emulated" and (config.world_size or config.device == "cuda"):
        raise InputError("Emulated ranks run on the CPU at each layout's own size. Add ranks=real.")
