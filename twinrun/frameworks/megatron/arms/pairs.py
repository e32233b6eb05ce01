"""From a config to the pairs of arms that a launch trains, with what the user should know of them."""

import dataclasses
from collections.abc import Iterator

from twinrun.configs.schema import Config
from twinrun.formats.spec import SHARDS, RunSpec, command_line, named_apart
from twinrun.frameworks.megatron import shrink
from twinrun.frameworks.megatron.arms import flags, inputs, nudging, run_spec, stand_ins, surroundings
from twinrun.frameworks.protocol import ArmPair

_LENGTHS = {"train-iters", "train-samples"}


def pairs(config: Config) -> list[ArmPair]:
    """Return the config's pair of arms or, for a shrunken recipe, one for each pass over its parallelism."""
    if not shrink.is_wanted(config, default="false"):
        return [_pair(config)]
    return [_pair(shrunken.config, shrunken) for shrunken in shrink.passes(config)]


def first_runs(config: Config) -> tuple[RunSpec, RunSpec]:
    """Return the first replicate of the baseline and of the candidate."""
    return named_apart(*run_spec.arm_runs(config))


def _pair(config: Config, shrunken: shrink.ShrunkenPass | None = None) -> ArmPair:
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
    notes = [*changes, *_notes(config, baseline, candidate)]
    return ArmPair(baseline, candidate, notes, shrunken.layout if shrunken else "")


def _notes(config: Config, baseline: RunSpec, candidate: RunSpec) -> Iterator[str]:
    if candidate.script:
        yield f"Script: {candidate.script.name}"
        if candidate.script.name == inputs.BUNDLED_SCRIPT and "tokenizer-type" not in candidate.flags:
            yield (
                "That script cannot train without a tokenizer and data. Give yours, or try it with "
                "+flags.tokenizer-type=NullTokenizer +flags.vocab-size=256 +flags.mock-data=true."
            )
    is_stretched = config.steps and candidate.script and "exit-interval" not in candidate.flags
    if is_stretched and flags.layered(dataclasses.replace(config, steps=None), config.arm).keys() & _LENGTHS:
        yield f"steps={config.steps} is past the recipe's end, which stretches its learning-rate schedule."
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
