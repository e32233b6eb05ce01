"""From a typed config to the first run of each arm."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, cast

from twinrun.configs.schema import Arm, Code, Config
from twinrun.errors import InputError
from twinrun.launch import flags, inputs, machine, sources
from twinrun.spec import Device, Flags, RunSpec, Source, digest_of


@contextlib.contextmanager
def about(arm: str) -> Iterator[None]:
    """Name the arm in an error."""
    try:
        yield
    except InputError as error:
        raise InputError(f"Arm {arm}: {error}") from None


def arm_runs(config: Config) -> tuple[RunSpec, RunSpec]:
    arms = (config.baseline, config.arm)
    chosen, needed = [], []
    for arm in arms:
        with about(arm.name):
            chosen.append(flags.merged(config, arm))
            needed.append(flags.fewest_ranks(chosen[-1]))
    forced = flags.forced(config, device(config))
    for name in forced:
        if chosen[0].get(name) != chosen[1].get(name):
            raise InputError(
                f"The arms differ in --{name}, which twinrun has to force in both with trainer="
                f"{config.trainer.name} and device={device(config)}. That change cannot be tested here."
            )
    # GTP ranks each take their own data, so real arms share a world size. An emulated arm has no use for
    # ranks beyond its own layout, which lets comparisons of several layouts share one baseline.
    world_sizes = needed if ranks(config) == "emulated" else [config.world_size or math.lcm(*needed)] * 2
    varied = _varied(config, chosen)
    baseline, candidate = (
        _run(config, arm, flags.without_unset({**own, **forced}), size, varied)
        for arm, own, size in zip(arms, chosen, world_sizes, strict=True)
    )
    return baseline, candidate


def ranks(config: Config) -> str:
    """A script has no emulated ranks, whatever the model's default is."""
    return config.ranks or ("real" if config.trainer.name == "megatron" else config.model.ranks)


def device(config: Config) -> Device:
    if config.device is None:
        has_gpus = config.cluster.gpus_per_node if config.cluster.name == "slurm" else machine.gpus()
        return "cuda" if ranks(config) == "real" and has_gpus else "cpu"
    return cast(Device, config.device)


def reruns_are_equal(config: Config, *chosen: Flags) -> bool:
    """The built-in trainer varies the order of its sums. A script on the CPU has nothing that varies."""
    is_deterministic = device(config) == "cpu" or any("deterministic-mode" in each for each in chosen)
    return config.trainer.name == "megatron" and is_deterministic


def _varied(config: Config, chosen: list[Flags]) -> Literal["rounding", "seed"]:
    if config.vary:
        return cast(Literal["rounding", "seed"], config.vary)
    # A new seed would take a branch off its run's data order, so that is left for the user to ask.
    return "seed" if reruns_are_equal(config, *chosen) and not config.branch_from else "rounding"


def _run(
    config: Config, arm: Arm, own: Flags, world_size: int, varied: Literal["rounding", "seed"]
) -> RunSpec:
    versions = sources.package_versions()
    code, image = _code(config.code, arm.code), config.cluster.container.image
    with about(arm.name):
        branch, first_step = inputs.branch(config.branch_from) if config.branch_from else (None, 0)
        run = RunSpec(
            arm=arm.name,
            replicate=0,
            flags=flags.with_micro_batch(own, world_size),
            env=flags.environment(config, arm),
            trainer="builtin",
            ranks=cast(Literal["real", "emulated"], ranks(config)),
            device=device(config),
            world_size=world_size,
            varied=varied,
            code=sources.megatron(code),
            pad_for_alignment=code.pad_for_alignment,
            # An image has its own packages, whatever this machine has.
            versions={} if image else versions,
            container=_container(image) if image else None,
            branch=branch,
            first_step=first_step,
            last_step=flags.last_step(own, first_step),
        )
        if config.trainer.name == "builtin":
            return dataclasses.replace(run, data=sources.text(config.data.path))
        return _with_script(run, config, code)


def _with_script(run: RunSpec, config: Config, code: Code) -> RunSpec:
    script = inputs.script(config.trainer.script, code)
    if run.device == "cuda" and run.pad_for_alignment is not None and script.name != inputs.BUNDLED_SCRIPT:
        raise InputError(
            "On GPUs your script runs as it is, so nothing can set GTP's padding for it. "
            "Add code.pad_for_alignment=null."
        )
    absolute, digests = inputs.located(run.flags)
    return dataclasses.replace(
        run,
        trainer="megatron",
        script=script,
        check_script=config.trainer.check_script,
        flags=absolute,
        inputs=digests,
    )


def _container(image: str) -> Source:
    """As pyxis tells them apart, an image is a file or else a name in a registry."""
    if not image.startswith(("/", "./", "../", "~")) and not image.endswith(".sqsh"):
        return Source(name=image, path=image, digest=digest_of(image))
    file = Path(image).expanduser().resolve()
    if not file.is_file():
        raise InputError(f"cluster.container.image: {file} is not a file.")
    return Source(name=str(file), path=str(file), digest=inputs.sampled_digest(file))


def _code(shared: Code, own: Code) -> Code:
    if own.release or own.path:
        return own
    if own.pad_for_alignment is None:
        return shared
    return dataclasses.replace(shared, pad_for_alignment=own.pad_for_alignment)
