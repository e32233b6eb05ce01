"""Turn two arms into ones that `audit` and `diff` can run here, and say what that leaves out.

A recipe names data, a tokenizer and GPU kernels that a laptop does not have.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinrun.configs.schema import Config
from twinrun.errors import about_arm
from twinrun.formats.spec import Flags, RunSpec, named_apart
from twinrun.frameworks.megatron.arms import (
    flags,
    parallelism,
    releases,
    run_spec,
    scripts,
    sources,
    stand_ins,
    surroundings,
)
from twinrun.frameworks.megatron.shrink import degrees

_COEFFICIENTS = "muon-coefficient-type"
_ON_A_CPU: Flags = {"use-cpu-initialization": True, "distributed-backend": "gloo"}
# A NaN is recorded, not raised.
_OBSERVED: Flags = {"no-check-for-nan-in-loss-and-grad": True, "log-interval": 1}


@dataclass(frozen=True)
class Portable:
    runs: list[RunSpec]
    not_checked: list[str]
    erased: list[str]
    """The flags and variables in which the arms were to differ, and here do not."""


def name_weights_differently(runs: Sequence[RunSpec]) -> bool:
    kinds = {
        (
            arm_flags.get("transformer-impl") == "local",
            "moe-grouped-gemm" in arm_flags,
            arm_flags.keys().isdisjoint(parallelism.PATTERNS),
        )
        for arm_flags in (run.flags for run in runs)
    }
    return len(kinds) > 1


def arms_here(config: Config, **changes: Any) -> list[RunSpec]:
    """Return both arms with `changes` to the config, whether or not their data is on this machine."""
    if config.trainer.name == "megatron":
        changes |= {"branch_from": None, "steps": None}
    return list(named_apart(*run_spec.arms_as_asked(dataclasses.replace(config, **changes))))


def arms_to_audit(config: Config) -> list[RunSpec]:
    """Return the arms at full size whatever `shrink` says: the audit needs no memory for the tensors."""
    arms = run_spec.arm_flags(config)
    world_size = config.world_size or degrees.world_size(arms)
    # A batch too small for two data ranks says that the recipe has only one.
    if not config.world_size and any(
        _batch_ranks(arm_flags) * flags.model_ranks(arm_flags) < world_size for arm_flags in arms[1:]
    ):
        world_size = math.lcm(*map(flags.fewest_ranks, arms))
    return arms_here(config, ranks="real", device="cpu", world_size=world_size)


def _batch_ranks(arm_flags: Flags) -> int:
    return flags.first_batch(arm_flags) // flags.count(arm_flags, "micro-batch-size")


def portable(runs: Sequence[RunSpec]) -> Portable:
    """Adapt the runs to this machine.

    Real ranks get a script and a corpus, since they are watched inside Megatron's own `pretrain()`.
    """
    asked = [run.flags for run in runs]
    not_checked, is_cpu = [], runs[0].device == "cpu"
    if runs[0].id == runs[1].id:
        not_checked.append("Any change, since the two arms have the same settings.")
    if runs[0].trainer == "megatron":
        not_checked.append("Your data, your tokenizer and the weights that you start from.")
    if not surroundings.knows_vocabulary(asked):
        not_checked.append(
            "The vocabulary's size, which only the tokenizer knows: one that needs no padding stood in. "
            "Add +flags.vocab-size=N."
        )
    text = runs[0].data or sources.text(None)
    placed = surroundings.with_vocabulary(asked)
    if any(releases.has_one_kind_of_newton_schulz(Path(run.code.path)) for run in runs):
        placed = [
            {name: value for name, value in placed_flags.items() if name != _COEFFICIENTS}
            for placed_flags in placed
        ]
        not_checked += [f"--{_COEFFICIENTS}, which this Megatron lacks."] * (
            _COEFFICIENTS in asked[0] | asked[1]
        )
    if runs[0].ranks == "real":
        placed = [surroundings.on_text(placed_flags, text) | _OBSERVED for placed_flags in placed]
    forced = stand_ins.still_forced(_ON_A_CPU, runs[0])
    given = [stand_ins.for_a_cpu(placed_flags) | forced for placed_flags in placed] if is_cpu else placed
    erased = stand_ins.erased(asked, given, has_single=any(run.world_size == 1 for run in runs))
    if is_cpu:
        erased += stand_ins.differing_gpu_variables(*runs)
        dropped = stand_ins.left_out(placed, list(map(stand_ins.for_a_cpu, placed)))
        if dropped or runs[0].stand_in:
            not_checked.append(stand_ins.caveat(dropped))
    if erased:
        not_checked.append(f"The arms' difference in {', '.join(erased)}, which had to be left out.")
    moved = []
    for run, arm_flags in zip(runs, given, strict=True):
        with about_arm(run.arm):
            flags.refuse_unknown(arm_flags)
        script = run.script
        if run.script and not run.check_script:
            not_checked.append("Your script, since trainer.check_script=false.")
        if not (run.script and run.check_script):
            script = scripts.of_checkout_or_ours(Path(run.code.path), arm_flags)
        env = stand_ins.environment_on_a_cpu(run.env) if is_cpu else run.env
        here = dataclasses.replace(run, flags=arm_flags, script=script, data=text, env=env)
        # A recipe with this tokenizer of its own keeps the size that it really has.
        is_own = run.script and run.flags.get("tokenizer-type") == "NullTokenizer"
        moved.append(here if is_own else surroundings.with_exact_vocabulary(here))
    return Portable(moved, list(dict.fromkeys(not_checked)), erased)
