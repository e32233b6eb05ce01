"""From a typed config to the first run of each arm."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, cast

from twinrun.configs.limits import check_choice
from twinrun.configs.schema import Arm, Config
from twinrun.errors import InputError, about_arm
from twinrun.formats.spec import Device, Flags, RunSpec
from twinrun.frameworks import revisions
from twinrun.frameworks.commands import container, environment, unset_variables
from twinrun.frameworks.megatron.arms import (
    flags,
    hybrid,
    inputs,
    parallelism,
    releases,
    scripts,
    sources,
    stand_ins,
)
from twinrun.processes import machine


def arm_runs(config: Config) -> tuple[RunSpec, RunSpec]:
    """Return the arms as they train: with the flags that their device forces, and their files found."""
    _check(config)
    asked = _arms(config)
    forced, is_cpu = flags.forced(config, device(config)), device(config) == "cpu"
    forced = stand_ins.still_forced(forced, asked[0])
    given = [flags.without_unset({**run.flags, **forced}) for run in asked]
    kept = list(map(stand_ins.for_a_cpu, given)) if is_cpu else given
    has_single = not (config.arm.parallel and config.baseline.parallel)
    erased = stand_ins.erased([run.flags for run in asked], kept, has_single=has_single)
    with_unset = [dataclasses.replace(run, env=run.variables, unset=[]) for run in asked]
    if is_cpu:
        erased += stand_ins.idle_variables(*with_unset)
    if erased:
        raise InputError(
            f"The arms differ in {', '.join(erased)}, which twinrun has to force or leave out in both with "
            f"trainer={config.trainer.name} and device={device(config)}. That change cannot be tested here."
        )
    dropped = stand_ins.left_out(given, kept)
    caveats = [stand_ins.caveat(dropped)] if is_cpu and (dropped or asked[0].stand_in) else []
    if is_cpu and (idle := stand_ins.differing_gpu_variables(*with_unset)):
        caveats.append(
            f"The arms' difference in {', '.join(idle)} has no effect on a CPU, and was not tested."
        )
    # A bf16 arm holds the rounding of what an fp32 arm holds.
    rounded = config.trainer.name == "builtin" and ("bf16" in kept[0]) != ("bf16" in kept[1])
    baseline, candidate = (
        _with_files_located(
            dataclasses.replace(run, flags=run_flags, caveats=caveats, rounded_fingerprint=rounded), config
        )
        for run, run_flags in zip(asked, kept, strict=True)
    )
    return baseline, candidate


def arms_as_asked(config: Config) -> tuple[RunSpec, RunSpec]:
    """Return the arms with their own flags, for commands that need neither their data nor their length."""
    _check(config)
    return _arms(config)


def with_flags(config: Config, baseline: Flags, candidate: Flags) -> Config:
    """Return the config whose arms have these flags, and no others."""

    def having(arm: Arm, run_flags: Flags) -> Arm:
        return dataclasses.replace(
            arm,
            flags={**dict.fromkeys(config.trainer.flags), **run_flags},
            env=config.variables_of(arm),
            model=None,
            optimizer=None,
        )

    return dataclasses.replace(
        config,
        model=dataclasses.replace(config.model, flags={}, flags_by_optimizer={}, env={}),
        optimizer=dataclasses.replace(config.optimizer, flags={}),
        flags={},
        steps=None,
        seed=None,
        baseline=having(config.baseline, baseline),
        arm=having(config.arm, candidate),
    )


def arm_flags(config: Config) -> list[Flags]:
    config = stand_ins.with_fitting_layers(config, device(config))
    chosen = []
    for arm in (config.baseline, config.arm):
        with about_arm(arm.name):
            chosen.append(flags.merged(config, arm))
    return chosen


def _arms(config: Config) -> tuple[RunSpec, RunSpec]:
    arms, chosen, needed = (config.baseline, config.arm), arm_flags(config), []
    for arm, run_flags in zip(arms, chosen, strict=True):
        with about_arm(arm.name):
            needed.append(flags.fewest_ranks(run_flags))
    # GTP ranks each take their own data, so real arms share a world size. An emulated arm has no use for
    # ranks beyond its own layout, which lets comparisons of several layouts share one baseline.
    shared = config.world_size or math.lcm(*needed)
    world_sizes = [
        shared if arm.parallel and ranks(config) != "emulated" else arm_ranks
        for arm, arm_ranks in zip(arms, needed, strict=True)
    ]
    chosen = _with_micro_batches(arms, chosen, world_sizes)
    chosen = [
        _as_hybrid_if_asked(config, arm, run_flags) for arm, run_flags in zip(arms, chosen, strict=True)
    ]
    stand_in, varied = stand_ins.are_needed(config, chosen), _what_varies(config, chosen)
    baseline, candidate = (
        dataclasses.replace(_run(config, arm, run_flags, size, varied), stand_in=stand_in)
        for arm, run_flags, size in zip(arms, chosen, world_sizes, strict=True)
    )
    return baseline, candidate


def _as_hybrid_if_asked(config: Config, arm: Arm, run_flags: Flags) -> Flags:
    if not arm.hybrid:
        return run_flags
    if config.trainer.name != "megatron":
        raise InputError("arm=hybrid needs trainer=megatron, which starts both models from one checkpoint.")
    with about_arm(arm.name):
        return hybrid.as_hybrid(run_flags)


def _with_micro_batches(arms: Sequence[Arm], chosen: list[Flags], world_sizes: list[int]) -> list[Flags]:
    sized = []
    for arm, run_flags, size in zip(arms, chosen, world_sizes, strict=True):
        with about_arm(arm.name):
            sized.append(flags.with_micro_batch(run_flags, size))
    if not any("num-experts" in run_flags for run_flags in chosen):
        return sized
    # A router's loss depends on the micro-batch, so sizes of our choosing would be a difference of ours.
    common = math.gcd(*(flags.count(run_flags, "micro-batch-size") for run_flags in sized))
    return [
        {**filled, "micro-batch-size": common, **run_flags}
        for filled, run_flags in zip(sized, chosen, strict=True)
    ]


def ranks(config: Config) -> str:
    """Choose between real and emulated ranks.

    A script has no emulated ranks, whatever the model's default is. Nor has context parallelism.
    """
    if config.ranks:
        return config.ranks
    arms = [flags.layered(config, arm) for arm in (config.baseline, config.arm)]
    cuts = (parallelism.TENSOR, parallelism.PIPELINE, parallelism.CONTEXT, parallelism.EXPERT)
    is_cut = any(run_flags.get(degree, 1) != 1 for run_flags in arms for degree in cuts)
    is_real = config.trainer.name == "megatron" or (is_cut and stand_ins.exceeds_own_layers(config))
    return "real" if is_real else config.model.ranks


def device(config: Config) -> Device:
    if config.device is None:
        has_gpus = config.cluster.gpus_per_node if config.cluster.name == "slurm" else machine.gpus()
        return "cuda" if ranks(config) == "real" and has_gpus else "cpu"
    return cast(Device, config.device)


def reruns_are_equal(config: Config, *chosen: Flags) -> bool:
    """Tell whether two runs of these flags would give the same losses.

    The built-in trainer varies the order of its sums. A script on the CPU has nothing that varies.
    """
    is_deterministic = device(config) == "cpu" or any(
        "deterministic-mode" in run_flags for run_flags in chosen
    )
    return config.trainer.name == "megatron" and is_deterministic


def _what_varies(config: Config, chosen: list[Flags]) -> Literal["rounding", "seed"]:
    if config.vary:
        return cast(Literal["rounding", "seed"], config.vary)
    # A new seed would take a branch off its run's data order, so that is left for the user to ask.
    return "seed" if reruns_are_equal(config, *chosen) and not config.branch_from else "rounding"


def _run(
    config: Config, arm: Arm, run_flags: Flags, world_size: int, varied: Literal["rounding", "seed"]
) -> RunSpec:
    versions = sources.package_versions()
    asked, image = revisions.code_of(config, arm), config.cluster.container.image
    with about_arm(arm.name):
        code = revisions.exported(asked)
        releases.check(code)
        branch, first_step = inputs.branch(config.branch_from) if config.branch_from else (None, 0)
        run = RunSpec(
            arm=arm.name,
            replicate=0,
            flags=run_flags,
            env=environment(config, arm),
            unset=unset_variables(config, arm),
            trainer="builtin",
            ranks=cast(Literal["real", "emulated"], ranks(config)),
            device=device(config),
            world_size=world_size,
            varied=varied,
            code=sources.megatron(code),
            pad_for_alignment=code.pad_for_alignment,
            # An image has its own packages, whatever this machine has.
            versions={} if image else versions,
            container=container(config),
            branch=branch,
            first_step=first_step,
            last_step=first_step,
        )
        if config.trainer.name == "builtin":
            return dataclasses.replace(run, data=sources.text(arm.data.path or config.data.path))
        named = config.trainer.script and revisions.exported_file(asked, config.trainer.script)
        named = named or (code.path and str(scripts.of_checkout(Path(code.path), run_flags)))
        return dataclasses.replace(
            run,
            trainer="megatron",
            script=inputs.script(named, code),
            check_script=config.trainer.check_script,
        )


def _with_files_located(run: RunSpec, config: Config) -> RunSpec:
    with about_arm(run.arm):
        flags.refuse_unknown(run.flags)
        env = stand_ins.environment_on_a_cpu(run.env) if run.device == "cpu" and run.stand_in else run.env
        run = dataclasses.replace(run, env=env, last_step=flags.last_step(run.flags, run.first_step))
        if run.script is None:
            return run
        is_ours = run.script.name == inputs.BUNDLED_SCRIPT
        if run.device == "cuda" and run.pad_for_alignment is not None and not is_ours:
            raise InputError(
                "On GPUs your script runs as it is, so nothing can set GTP's padding for it. "
                "Add code.pad_for_alignment=null."
            )
        absolute, digests = inputs.located(run.flags)
        return dataclasses.replace(run, flags=absolute, inputs=digests)


def _check(config: Config) -> None:
    check_choice("ranks", ranks(config), ("real", "emulated"))
    arms, trainer = (config.baseline, config.arm), config.trainer
    if trainer.command or trainer.log or trainer.pattern or any(arm.world_size for arm in arms):
        raise InputError("trainer.command, .log, .pattern and an arm's own world_size need trainer=command.")
    if config.args or any(arm.args for arm in arms):
        raise InputError(
            "Megatron's arms take flags, not args. Write +flags.NAME=VALUE or +arm.flags.NAME=VALUE."
        )
    is_emulated = ranks(config) == "emulated"
    if config.trainer.name == "builtin" and (config.trainer.script or config.branch_from):
        raise InputError("trainer.script and branch_from need trainer=megatron.")
    if config.trainer.name == "megatron" and is_emulated:
        raise InputError("trainer=megatron runs your script in real processes. Use ranks=real.")
    if config.trainer.name == "megatron" and any(holder.data.path for holder in (config, *arms)):
        raise InputError("data.path is text for trainer=builtin. A script takes +flags.data-path=PREFIX.")
    if is_emulated and (config.world_size or config.device == "cuda"):
        raise InputError("Emulated ranks run on the CPU at each layout's own size. Add ranks=real.")
