"""From a config to the first run of each arm. Bridge's own config says how many ranks and steps."""

import dataclasses
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, cast

from twinrun.configs.schema import Arm, Config
from twinrun.errors import InputError, RunFailedError, about_arm
from twinrun.formats.spec import Device, RunSpec, Settings, digest_of, file_digest, named_apart
from twinrun.frameworks import commands, revisions
from twinrun.frameworks.bridge import layouts, sources
from twinrun.frameworks.megatron.arms import sources as megatron_sources
from twinrun.frameworks.megatron.arms.stand_ins import STOOD_IN
from twinrun.frameworks.protocol import ArmPair
from twinrun.processes import machine
from twinrun.processes.programs import call, harness
from twinrun.processes.variables import GPU_VARIABLE
from twinrun.processes.workers import Workers, started

DEPENDENCIES, RECIPE_FILE = "dependencies", "recipe-file"
"""Among a run's flags. Its words are the recipe and its overrides, and its `script` is the Bridge."""
OTHER_MASKS = "draws-other-masks"
"""A flag too, of arms whose layouts draw other masks at the same rates. A diff turns their dropout off."""
DROPOUT = ("model.hidden_dropout", "model.attention_dropout")

_RESOLVE_SECONDS = 600
SET_BY_TWINRUN = {
    "rng.seed": "Use seed=N",
    "dataset.random_seed": "Use seed=N",
    "train.exit_interval": "Use steps=N",
    "checkpoint.save": "Use out=DIR",
    "checkpoint.load": "Runs start from one shared init, and resume from their own checkpoints",
    "checkpoint.pretrained_checkpoint": "Runs start from one shared init",
}
_DECIDES_THE_DATA_OR_INIT = re.compile(
    r"dataset\.(blend.*|data_path|split|seq_length|dataloader_type)|tokenizer\.tokenizer_.*"
    r"|train\.(global_batch_size|rampup_batch_size|train_iters)|model\.(embedding_)?init_method.*"
)
_NUDGED = (
    "Reruns would be bitwise equal under these settings, so each run's init was nudged as rounding would: "
    "one weight in 16 moved by its last bit."
)

_resolved: dict[str, Settings] = {}


def pairs(config: Config, shared: Workers | None = None) -> list[ArmPair]:
    """Return one pair, or one for each pass over a shrunken recipe's kinds of parallelism."""
    _refuse_other_keys(config)
    arms, runs, asked = (config.baseline, config.arm), [], []
    with started(shared) as workers:
        for arm in arms:
            with about_arm(arm.name):
                runs.append(_as_asked(config, arm))
                asked.append(resolved(runs[-1], workers, as_typed=True))
        _refuse_unmatched(runs, asked, is_ablation=config.ablation)
        parallel, is_cpu = [arm.parallel for arm in arms], runs[0].device == "cpu"
        wanted = str(config.shrink or "auto").lower()
        if wanted not in ("true", "false", "auto"):
            raise InputError(f"shrink must be true, false or auto, not {config.shrink!r}.")
        if wanted == "true" or (
            wanted == "auto" and is_cpu and layouts.is_too_large_for_a_cpu(asked, parallel)
        ):
            passes = layouts.shrunken(asked, parallel, config.steps)
        else:
            passes = [_with_world_sizes(layouts.full_size(asked, parallel), config)]
        made, kept = [], set[str]()
        for layout in passes:
            completed = [_completed(runs[side], layout, side, config, workers) for side in (0, 1)]
            settings = [resolved(run, workers) for run in completed]
            kept |= _differing(*settings)
            baseline, candidate = named_apart(*_varying(config, completed, settings, layout))
            made.append(ArmPair(baseline, candidate, candidate.caveats, layout.name))
    is_about_a_layout = not all(parallel)
    for key in sorted(_differing(*asked) - kept):
        if not (is_about_a_layout and layouts.goes_with_parallelism(key)):
            raise InputError(
                f"The arms differ in {key}, and on a CPU or shrunken they would not. Set it alike in both "
                "arms to ask about the rest, or use device=cuda with shrink=false."
            )
    return made


def resolved(run: RunSpec, workers: Workers, *, as_typed: bool = False) -> Settings:
    """Return a run's settings. Unless wanted `as_typed`, they are fitted to its device and judged."""
    is_cpu = run.device == "cpu" and not as_typed
    asking = call(
        harness.megatron.bridge.recipe.resolve,
        folders=folders(run),
        recipe=run.words[0],
        overrides=run.words[1:],
        on_a_cpu=is_cpu,
        # What Bridge accepts depends on the GPU, so there the shared init's job judges it.
        world_size=run.world_size if is_cpu else None,
    )
    assert run.script
    # Importing Bridge takes seconds, and one command plans several times.
    key = digest_of([asking.arguments, run.code.digest, run.script.digest, run.env, run.inputs])
    if key not in _resolved:
        try:
            _resolved[key] = dict(workers.start_without_a_gpu(run, asking).result(_RESOLVE_SECONDS))
        except RunFailedError as error:
            raise InputError(f"Bridge could not build its config: {error}") from None
    return _resolved[key]


def folders(run: RunSpec) -> list[str]:
    """Return the folder of the run's Bridge, and that of its dependencies if they have their own."""
    assert run.script
    return [run.script.path, *([str(run.flags[DEPENDENCIES])] if DEPENDENCIES in run.flags else [])]


def _refuse_other_keys(config: Config) -> None:
    supported = ("a Megatron release", "arm=single", "shrink")
    for what in [*commands.megatrons_keys(config), *["trainer.command"] * bool(config.trainer.command)]:
        if what not in supported:
            raise InputError(
                f"trainer=bridge cannot act on {what}. Give Bridge's own overrides, as in "
                "+arm.args=[model.tensor_model_parallel_size=2]."
            )
    if not config.trainer.recipe:
        raise InputError("Give the recipe, as in trainer.recipe=llama32_1b_pretrain_config.")


def _as_asked(config: Config, arm: Arm) -> RunSpec:
    """Return enough of a run for its words to be resolved."""
    overrides, code = [*config.args, *arm.args], revisions.code_of(config, arm)
    commands.refuse_secret("The command", shlex.join(overrides))
    for override in overrides:
        key, equals, _ = override.partition("=")
        if not equals or key.startswith("-"):
            raise InputError(f"`{override}` is no override of Bridge's. Write it as in optimizer.lr=3e-4.")
        if advice := SET_BY_TWINRUN.get(key.lstrip("+")):
            raise InputError(f"twinrun sets {key} itself. {advice}.")
    recipe, paths, inputs = str(config.trainer.recipe), {}, {}
    if ":" in recipe:
        named, _, function = recipe.rpartition(":")
        file = Path(revisions.exported_file(code, named)).expanduser().resolve()
        if not file.is_file():
            raise InputError(f"trainer.recipe: {file} is not a file.")
        recipe, paths[RECIPE_FILE], inputs[str(file)] = f"{file}:{function}", str(file), file_digest(file)
    if dependencies := sources.dependencies():
        paths[DEPENDENCIES], inputs[str(dependencies)] = str(dependencies), dependencies.name
    megatron, bridge = sources.trainer_code(revisions.exported(code))
    has_gpus = config.cluster.gpus_per_node if config.cluster.name == "slurm" else machine.gpus()
    container = commands.container(config)
    return RunSpec(
        arm=arm.name,
        replicate=0,
        words=[recipe, *overrides],
        flags={**paths},
        inputs=inputs,
        env=commands.environment(config, arm),
        unset=commands.unset_variables(config, arm),
        trainer="bridge",
        ranks="real",
        device=cast(Device, config.device or ("cuda" if has_gpus else "cpu")),
        world_size=1,
        varied="rounding",
        code=megatron,
        script=bridge,
        container=container,
        stand_in=True,
        pad_for_alignment=None,
        # An image has its own packages, whatever this machine has.
        versions={} if container else megatron_sources.package_versions(),
        last_step=0,
    )


def _differing(baseline: Mapping[str, str], candidate: Mapping[str, str]) -> set[str]:
    return {key for key in {*baseline, *candidate} if baseline.get(key) != candidate.get(key)}


def _refuse_unmatched(runs: Sequence[RunSpec], asked: Sequence[Settings], *, is_ablation: bool) -> None:
    differing = _differing(*asked)
    for key in () if is_ablation else sorted(filter(_DECIDES_THE_DATA_OR_INIT.fullmatch, differing)):
        raise InputError(
            f"The arms differ in {key} ({asked[0].get(key)} and {asked[1].get(key)}), so they would not "
            "start from the same weights, see the same batches and take the same steps. Set it for both "
            "arms, or add ablation=true."
        )
    variables = _differing(runs[0].variables, runs[1].variables) | {
        key.removeprefix("env_vars.") for key in differing
    }
    for name in sorted(filter(GPU_VARIABLE.fullmatch, variables)) if runs[0].device == "cpu" else ():
        raise InputError(f"The arms differ in {name}, which has no effect on a CPU. Use device=cuda.")


def _with_world_sizes(layout: layouts.Layout, config: Config) -> layouts.Layout:
    sizes = []
    for arm, fewest in zip((config.baseline, config.arm), layout.world_sizes, strict=True):
        sizes.append(arm.world_size or (config.world_size if arm.parallel else None) or fewest)
    return dataclasses.replace(layout, world_sizes=sizes)


def _completed(run: RunSpec, layout: layouts.Layout, side: int, config: Config, workers: Workers) -> RunSpec:
    words = [*run.words, *layout.overrides[side]]
    run = dataclasses.replace(run, words=words, world_size=layout.world_sizes[side])
    with about_arm(run.arm):
        settings = resolved(run, workers)
        scheduled = settings["train.train_iters"]
        if not (scheduled.isdecimal() or config.steps):
            raise InputError("The recipe counts its length in samples or epochs. Add steps=N.")
        if scheduled.isdecimal() and (config.steps or 0) > int(scheduled):
            raise InputError(f"steps={config.steps} is beyond train.train_iters={scheduled}. Raise that.")
    flags = {
        **run.flags,
        "seed": int(settings["rng.seed"]) if config.seed is None else config.seed,
        "steps": (last_step := config.steps or int(scheduled)),
        # A recipe can change while its name does not, as with the model's config on Hugging Face.
        "settings": digest_of({key: value for key, value in settings.items() if not is_a_place(key)}),
    }
    return dataclasses.replace(run, flags=flags, last_step=last_step)


def is_a_place(key: str) -> bool:
    """Tell whether a setting is one of the folders that a recipe derives from the working folder."""
    return key in ("checkpoint.save", "checkpoint.load", "logger.tensorboard_dir")


def has_dropout(settings: Settings) -> bool:
    return any(float(settings[key]) for key in DROPOUT)


def _varying(
    config: Config, runs: Sequence[RunSpec], settings: Sequence[Settings], layout: layouts.Layout
) -> list[RunSpec]:
    """Return the runs with what differs between their replicates, and with their caveats."""
    is_cpu = runs[0].device == "cpu"
    reruns_are_equal = is_cpu or any(
        arm_settings["model.deterministic_mode"] == "True" for arm_settings in settings
    )
    draws_other_masks = any(map(has_dropout, settings)) and (
        runs[0].world_size != runs[1].world_size
        or any(
            key == "train.micro_batch_size" or layouts.goes_with_parallelism(key)
            for key in _differing(*settings)
        )
    )
    varied = config.vary or ("seed" if reruns_are_equal or draws_other_masks else "rounding")
    if varied == "rounding" and draws_other_masks:
        raise InputError(
            "Each layout draws its own dropout masks, and with vary=rounding all its runs share them, so the "
            f"masks would pass for a difference. Use vary=seed, or add +args=[{'=0,'.join(DROPOUT)}=0]."
        )
    nudged = reruns_are_equal and varied == "rounding"
    shrunken = (
        f"This is the shrunken recipe ({layout.name}), on mock data. It can show a fault of the full one, "
        "but not its size, nor one that needs more ranks, nor its speed."
    )
    caveats = [*[shrunken] * bool(layout.name), *[STOOD_IN] * is_cpu, *[_NUDGED] * nudged]
    kind = cast(Literal["rounding", "seed"], varied)
    is_turned_off = draws_other_masks and _differing(*settings).isdisjoint(DROPOUT)
    caveats += ["The arms draw other dropout masks, so a diff of them runs without dropout."] * is_turned_off
    marks = {OTHER_MASKS: True} if is_turned_off else {}
    return [
        dataclasses.replace(run, varied=kind, nudged=nudged, caveats=caveats, flags=run.flags | marks)
        for run in runs
    ]
