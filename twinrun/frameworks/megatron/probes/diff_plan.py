"""Choose the ranks and the steps with which `diff` runs two arms."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from twinrun.configs.schema import Config
from twinrun.errors import InputError
from twinrun.formats.spec import SHARDS, Flags, RunSpec
from twinrun.frameworks.megatron import shrink
from twinrun.frameworks.megatron.arms import flags, parallelism, run_spec, surroundings
from twinrun.frameworks.megatron.probes.portable import Portable, arms_here, portable
from twinrun.frameworks.megatron.shrink import degrees
from twinrun.processes import machine, ranks

MOST_PARAMETERS = {"cpu": 30_000_000, "cuda": 300_000_000}
MOST_CPU_WORK = 10**11
"""Parameters times the tokens of a step."""

_LEAST_SCHEDULE_STEPS = 100
_DROPOUT = ("attention-dropout", "hidden-dropout")
_RANDOM_ROUTING = ("moe-input-jitter-eps", "moe-router-force-load-balancing", "moe-router-force-biased")
_MOST_INDEXED_STEPS = 1000


@dataclass(frozen=True)
class DiffPlan:
    arms: Portable
    fewer_shards: Portable | None = None
    """For an emulated layout, the same arms on two real GTP ranks, which do communicate."""
    shrunken: shrink.ShrunkenPass | None = None

    def to_audit(self) -> list[RunSpec]:
        """Return the runs to audit. The audit runs on the CPU, whatever the arms do."""
        return portable([dataclasses.replace(run, device="cpu", ranks="real") for run in self.arms.runs]).runs


def plan_diffs(config: Config) -> list[DiffPlan]:
    """Return one plan, or one for each pass over a shrunken recipe's kinds of parallelism."""
    # A short schedule would end within the steps taken, and leave nothing to compare at a rate of 0.
    config = dataclasses.replace(config, steps=config.steps and max(config.steps, _LEAST_SCHEDULE_STEPS))
    if not shrink.is_wanted(config, default="false" if config.ranks == "emulated" else "auto"):
        return [plan_diff(config)]
    passes = shrink.passes(dataclasses.replace(config, branch_from=None))
    return [
        DiffPlan(
            _prepare_for_diff(list(map(surroundings.with_exact_vocabulary, arms_here(small.config)))),
            shrunken=small,
        )
        for small in passes
    ]


def plan_diff(config: Config) -> DiffPlan:
    """Plan a diff on real ranks, unless emulated ones are asked for or this machine cannot hold them."""
    if config.ranks not in (None, "real"):
        return DiffPlan(_prepare_for_diff(arms_here(config)))
    device = config.device if machine.gpus() or config.trainer.name == "builtin" else "cpu"
    config = dataclasses.replace(config, device=device)
    fewest = degrees.world_size(run_spec.arm_flags(config))
    for world_size in dict.fromkeys([config.world_size or fewest, fewest]):
        runs = arms_here(config, ranks="real", world_size=world_size)
        if all(map(_fits, runs)):
            arms = _prepare_for_diff(runs)
            if config.world_size not in (None, world_size):
                arms.not_checked.append(f"world_size={config.world_size}: the arms ran at {world_size}.")
            return DiffPlan(arms)
    smaller = arms_here(_with_two_shards(config), ranks="real", world_size=None)
    if config.ranks == "real" or config.trainer.name != "builtin" or not all(map(_fits, smaller)):
        for run in runs:
            ranks.check_fits(run)
    emulated = arms_here(config, ranks="emulated", world_size=None, device="cpu")
    return DiffPlan(_prepare_for_diff(emulated), _prepare_for_diff(smaller))


def overrides_without_each_parallelism(config: Config) -> Iterator[list[str]]:
    """Yield, for each kind of parallelism that the candidate has, the overrides that take it away."""
    arm_flags = flags.merged(config, config.arm)
    for kind in parallelism.FLAGS:
        fewer = parallelism.without(arm_flags, kind)
        changed = [name for name, value in arm_flags.items() if value and fewer.get(name) != value]
        if any(str(arm_flags[name]) != "1" for name in changed):
            yield [f"+arm.flags.{name}={repr(fewer[name]) if name in fewer else 'null'}" for name in changed]


def why_routing_depends_on_the_layout(run: RunSpec) -> str | None:
    by_design = "the tokens that each rank holds, so it depends on the layout by design"
    if "sinkhorn" in str(run.flags.get("moe-router-load-balancing-type")):
        return f"sinkhorn routing balances {by_design}"
    if run.flags.get("moe-expert-capacity-factor"):
        return f"an expert's capacity counts {by_design}"
    return None


def check_size(run: RunSpec, observed: Mapping[str, Any]) -> None:
    count, tokens = _parameters(observed), observed["tokens_per_step"]
    if count > MOST_PARAMETERS[run.device]:
        excess = f"has {count:,} parameters, and diff takes {MOST_PARAMETERS[run.device]:,}"
    elif run.device == "cpu" and count * tokens > MOST_CPU_WORK:
        excess = f"has {tokens:,} tokens a step, and at its size diff takes {MOST_CPU_WORK // count:,}"
    else:
        return
    raise InputError(
        f"Arm {run.arm} {excess} on device={run.device}. Add shrink=true. `twinrun audit` works at full "
        "size, and so does a recording on your cluster: `twinrun launch ... cluster=slurm steps=3 record=3`."
    )


def steps(runs: Sequence[RunSpec], baseline: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Plan the diff's four or five steps, from what the audit observed of the baseline.

    A first update under warm-up is 0, so the schedule jumps into the warm-up, and later into the decay.
    The two random gradients lie on either side of the clipping threshold.
    """
    at_threshold = (baseline["clip"] or 1) / math.sqrt(_parameters(baseline))
    in_warm_up = int(baseline["warm_up_samples"]) // 2
    # Megatron overlaps no gather in its first step, and what one overlapped step leaves shows in the next.
    is_gathered_late = any(run.flags.get("overlap-param-gather") for run in runs)
    planned = [
        (in_warm_up, None),
        (in_warm_up, at_threshold * 4),
        *[(in_warm_up, None)] * is_gathered_late,
        (in_warm_up, at_threshold / 4),
        (in_warm_up + int(baseline["decay_samples"]) // 2, None),
    ]
    return [
        {"number": number, "skipped_samples": skipped, "random_gradient_sd": sd}
        for number, (skipped, sd) in enumerate(planned, 1)
    ]


def _parameters(observed: Mapping[str, Any]) -> int:
    on_rank = sum(math.prod(rule["shape"]) for rule in observed["parameters"].values())
    experts = sum(
        math.prod(rule["shape"]) for name, rule in observed["parameters"].items() if ".experts." in name
    )
    return int(on_rank + experts * (observed["expert_ranks"] - 1))


def _fits(run: RunSpec) -> bool:
    try:
        ranks.check_fits(run)
    except InputError:
        return False
    return True


def _with_two_shards(config: Config) -> Config:
    def shrunk(arm: Any) -> Any:
        merged = flags.merged(config, arm)
        two = 2 * int(str(merged.get("tensor-model-parallel-size", 1)))
        fewer = {SHARDS: two} if int(str(merged.get(SHARDS, 1))) > two else {}
        return dataclasses.replace(arm, flags={**arm.flags, **fewer})

    return dataclasses.replace(config, arm=shrunk(config.arm), baseline=shrunk(config.baseline))


def _prepare_for_diff(runs: Sequence[RunSpec]) -> Portable:
    arms = portable(runs)
    baseline, candidate = (run.flags for run in arms.runs)
    not_checked = list(arms.not_checked)
    # Two layouts draw other masks, which would hide everything else.
    no_dropout = {name: 0.0 for name in _DROPOUT if baseline.get(name) == candidate.get(name) != 0}
    if no_dropout:
        not_checked.append("Dropout, which was turned off in both arms.")
    random = [name for name in _RANDOM_ROUTING if name in baseline and baseline[name] == candidate.get(name)]
    not_checked += [f"--{name}, which draws random numbers and was left out of both arms." for name in random]
    changed = []
    for run in arms.runs:
        kept = {name: value for name, value in run.flags.items() if name not in random}
        changed.append(dataclasses.replace(run, flags=kept | no_dropout | _short_training_flags(run.flags)))
    return Portable(changed, not_checked, arms.erased)


def _short_training_flags(arm_flags: Flags) -> Flags:
    """Return the flags that cut the training's length.

    Megatron indexes the data of the whole training first. The learning rate keeps its schedule.
    """
    unit = "samples" if "train-samples" in arm_flags else "iters"
    length = flags.count(arm_flags, f"train-{unit}", _LEAST_SCHEDULE_STEPS)
    a_step = flags.first_batch(arm_flags) if unit == "samples" else 1
    kept = min(max(length, _LEAST_SCHEDULE_STEPS * a_step), _MOST_INDEXED_STEPS * a_step)
    return {f"train-{unit}": kept, f"lr-decay-{unit}": arm_flags.get(f"lr-decay-{unit}", max(length, kept))}
