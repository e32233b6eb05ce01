"""From a config to the first run of each arm. torchtitan's own parser says how many ranks and steps."""

import dataclasses
import math
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Literal, cast

from twinrun.configs.schema import Arm, Config
from twinrun.errors import InputError, RunFailedError, about_arm
from twinrun.formats.spec import Device, Flags, RunSpec, Settings, Values, digest_of, named_apart
from twinrun.frameworks import commands, equal_tokens, revisions
from twinrun.frameworks.protocol import ArmPair
from twinrun.frameworks.torchtitan import assets, held_out, refusals, sources
from twinrun.processes import machine
from twinrun.processes.programs import call, harness
from twinrun.processes.variables import GPU_VARIABLE
from twinrun.processes.workers import Workers, started

DATA_DEGREE = "data-parallel-degree"
"""Among a run's flags, which hold what twinrun made of its words."""
DATA_STREAMS = "data-streams"
"""The baseline's data-parallel degree, for a candidate with another."""
TOKENIZER, DATASET = "hf_assets_path", "dataloader.dataset_path"
"""Flags too, for the user's own files."""
OWN_TOKENIZER, OWN_TEXT = "byte-tokenizer", "embedded-text"
"""In their place, with a digest of twinrun's."""

_DEFAULT_SEED = 1234
_RESOLVE_SECONDS = 600
# Where the debug configs look, in a checkout of torchtitan.
_DEBUG_TOKENIZER, _DEBUG_DATASET = Path("tests/assets/tokenizer"), Path("tests/assets/c4_test")
_SUBCOMMAND = re.compile(r"activation[-_]checkpoint:")
_NUDGED = (
    "Reruns would be bitwise equal under these settings, so each run's init was nudged as rounding would: "
    "one weight in 16 moved by its last bit."
)
_ON_A_CPU = "On a CPU, dense attention stands in for FlexAttention, and nothing is compiled."

_settings_in_this_plan: dict[str, Settings] = {}


def pair(config: Config, values: tuple[Values, Values] = ({}, {}), workers: Workers | None = None) -> ArmPair:
    refusals.check_keys(config)
    equal_tokens.refuse_own_steps(config)
    with started(workers) as running:
        arms = _resolved_arms(config, values, running)
        untuned = _resolved_arms(config, ({}, {}), running) if config.ablation and any(values) else arms
    runs, settings, notes = [arm.run for arm in arms], [arm.settings for arm in arms], list[str]()
    refusals.check_pair(settings[0], settings[1], runs[0].device, must_match=not config.ablation)
    if config.ablation:
        made, notes = held_out.as_ablation(arms, untuned, config)
        runs = [dataclasses.replace(run, words=_join_arguments(run.words, options)) for run, options in made]
    else:
        _check_same_batches(runs, settings)
    _check_alike(runs)
    runs, on_the_batches = _with_the_baselines_batches(runs, settings)
    baseline, candidate = named_apart(*_with_variation(config, runs, settings))
    return ArmPair(baseline, candidate, [*candidate.caveats, *on_the_batches, *notes])


def _resolved_arms(
    config: Config, values: tuple[Values, Values], workers: Workers
) -> list[held_out.ResolvedArm]:
    resolved = []
    for arm, tuned in zip((config.baseline, config.arm), values, strict=True):
        with about_arm(arm.name):
            options = [f"--{name.lstrip('-')}={value}" for name, value in tuned.items()]
            asked = _unresolved_run(config, dataclasses.replace(arm, args=_join_arguments(arm.args, options)))
            settings = _remembered_settings(asked, workers)
            refusals.check_settings(settings)
            run = _with_resolved_settings(asked, settings, config, arm)
        resolved.append(
            held_out.ResolvedArm(
                run=run,
                settings=settings,
                tuned=tuned,
                tokens_per_step=sequences_per_step(run, settings) * int(settings["training.seq_len"]),
                data_degree=_data_degree(run),
                tokenizer=run.flags.get(TOKENIZER),
                reads_own_text=OWN_TEXT in run.flags,
            )
        )
    return resolved


def _remembered_settings(run: RunSpec, workers: Workers) -> Settings:
    """Ask torchtitan once for each arm of a plan. Tuning pairs one arm with every value of the other."""
    key = digest_of([run.words, run.variables, run.code.digest, run.device])
    if key not in _settings_in_this_plan:
        _settings_in_this_plan[key] = resolving(run, workers)()
    return _settings_in_this_plan[key]


def forget() -> None:
    _settings_in_this_plan.clear()


def resolving(run: RunSpec, workers: Workers) -> Callable[[], Settings]:
    task = workers.start_without_a_gpu(run, call(harness.torchtitan.settings.resolve, words=run.words))

    def answer() -> Settings:
        try:
            return dict(task.result(_RESOLVE_SECONDS))
        except RunFailedError as error:
            raise InputError(f"torchtitan could not resolve its config: {error}") from None

    return answer


def data_streams(run: RunSpec) -> int:
    """Return the data-parallel degree whose data order the run has."""
    return int(str(run.flags.get(DATA_STREAMS, run.flags[DATA_DEGREE])))


def _with_the_baselines_batches(
    runs: list[RunSpec], settings: list[Settings]
) -> tuple[list[RunSpec], list[str]]:
    """Have the candidate read as the baseline's data ranks do. Returns the runs, and what to say of that."""
    baseline, candidate = runs
    ours, theirs = map(_data_degree, runs)
    if ours == theirs or len(set(map(sequences_per_step, runs, settings))) > 1:
        return runs, []
    note = (
        f"The arms' data-parallel degrees are {ours} and {theirs}, and torchtitan's data order changes with "
        f"that degree. So {candidate.arm} reads the baseline's batches, which may slow its loader."
    )
    return [baseline, dataclasses.replace(candidate, flags={**candidate.flags, DATA_STREAMS: ours})], [note]


def sequences_per_step(run: RunSpec, settings: Settings) -> int:
    given = int(settings["training.global_batch_size"])
    return given if given >= 0 else int(settings["training.local_batch_size"]) * _data_degree(run)


def _data_degree(run: RunSpec) -> int:
    return int(str(run.flags[DATA_DEGREE]))


def _unresolved_run(config: Config, arm: Arm) -> RunSpec:
    """Build just enough of a run for its words to be resolved."""
    code = sources.torchtitan(revisions.exported(revisions.code_of(config, arm)).path)
    if not (config.trainer.module and config.trainer.config):
        raise InputError("Give trainer.module and trainer.config, as torchtitan's --module and --config.")
    words = ["--module", config.trainer.module, "--config", config.trainer.config]
    words += _join_arguments(config.args, arm.args)
    commands.refuse_secret("The command", shlex.join(words))
    refusals.check_words(words)
    has_gpus = config.cluster.gpus_per_node if config.cluster.name == "slurm" else machine.gpus()
    container = commands.container(config)
    return RunSpec(
        arm=arm.name,
        replicate=0,
        words=words,
        flags={},
        env=commands.environment(config, arm),
        unset=commands.unset_variables(config, arm),
        trainer="torchtitan",
        ranks="real",
        device=cast(Device, config.device or ("cuda" if has_gpus else "cpu")),
        world_size=1,
        varied="rounding",
        code=code,
        container=container,
        pad_for_alignment=None,
        # An image has its own packages, whatever this machine has.
        versions={} if container else {"torch": sources.installed("torch").version},
        last_step=0,
    )


def _join_arguments(shared: list[str], arm_words: list[str]) -> list[str]:
    """Join the shared arguments and an arm's own.

    All that follows a subcommand belongs to it, so that goes last. An arm's own replaces a shared one.
    """

    def parted(words: list[str]) -> tuple[list[str], list[str]]:
        start = next((index for index, word in enumerate(words) if _SUBCOMMAND.match(word)), len(words))
        return words[:start], words[start:]

    (shared_options, shared_rest), (own_options, own_rest) = parted(shared), parted(arm_words)
    return [*shared_options, *own_options, *(own_rest or shared_rest)]


def _with_resolved_settings(run: RunSpec, settings: Settings, config: Config, arm: Arm) -> RunSpec:
    world_size, data_degree = _layout(settings, arm.world_size or config.world_size)
    scheduled = int(settings["training.steps"])
    last_step, words = config.steps or scheduled, run.words
    if last_step > scheduled:
        if "training.steps" in refusals.options(words):
            raise InputError(f"steps={last_step} is beyond --training.steps {scheduled}. Keep one.")
        words = ["--training.steps", str(last_step), *words]
    if last_step < 1:
        raise InputError(f"training.steps must be at least 1, not {last_step}.")
    own_seed = _DEFAULT_SEED if settings["debug.seed"] == "None" else int(settings["debug.seed"])
    flags: Flags = {
        "seed": own_seed if config.seed is None else config.seed,
        "steps": last_step,
        DATA_DEGREE: data_degree,
        # A config function can change while its name does not.
        "settings": digest_of(settings),
        **_tokenizer(settings),
        **_dataset(settings),
    }
    return dataclasses.replace(run, words=words, flags=flags, world_size=world_size, last_step=last_step)


def _layout(settings: Settings, world_size: int | None) -> tuple[int, int]:
    """Return the number of ranks, by default the fewest that fit, and the data-parallel degree on them."""

    def degree(kind: str) -> int:
        given = int(settings[f"parallelism.{kind}_degree"])
        if given < 1 and (kind, given) != ("data_parallel_shard", -1):
            raise InputError(f"parallelism.{kind}_degree must be at least 1, not {given}.")
        return given

    # Experts are spread over the ranks that also shard the weights or the sequence.
    within = degree("tensor_parallel") * degree("context_parallel")
    of_a_model, shards = within * degree("pipeline_parallel"), degree("data_parallel_shard")
    fewest_shards = shards if shards > 0 else math.lcm(within, degree("expert_parallel")) // within
    fewest = of_a_model * degree("data_parallel_replicate") * fewest_shards
    if world_size and (world_size % fewest or (shards > 0 and world_size != fewest)):
        fits = fewest if shards > 0 else f"a multiple of {fewest}"
        raise InputError(f"Its layout needs {fits} ranks, not world_size={world_size}.")
    return world_size or fewest, (world_size or fewest) // of_a_model


def _tokenizer(settings: Settings) -> Flags:
    folder = Path(settings[TOKENIZER])
    if folder.exists():
        return {TOKENIZER: str(folder.resolve())}
    if folder == _DEBUG_TOKENIZER:
        return {OWN_TOKENIZER: assets.digest()}
    if settings.get("tokenizer.class") != "HuggingFaceTokenizer":
        return {}
    raise InputError(f"There is no tokenizer in {folder}. Give its folder with +args=[--{TOKENIZER},DIR].")


def _dataset(settings: Settings) -> Flags:
    given = settings.get(DATASET, "None")
    is_debug = settings.get("dataloader.dataset", "").lower() == "c4_test"
    if given == "None" and not is_debug:
        return {}
    if (path := _DEBUG_DATASET if given == "None" else Path(given)).exists():
        return {DATASET: str(path.resolve())}
    if given == "None":
        return {OWN_TEXT: assets.digest()}
    # Any other name may be that of a dataset on a hub.
    if path.is_absolute() or given.startswith("."):
        raise InputError(f"--{DATASET}: {given} does not exist.")
    return {}


def _check_same_batches(runs: list[RunSpec], settings: list[Settings]) -> None:
    ours, theirs = map(sequences_per_step, runs, settings)
    if ours != theirs:
        raise InputError(
            f"The arms take {ours} and {theirs} sequences a step. Give both one batch size, as in "
            f"+args=[--training.global_batch_size,{math.lcm(ours, theirs)}], or add ablation=true."
        )


def _check_alike(runs: list[RunSpec]) -> None:
    baseline, candidate = runs
    for name, _ in sorted(baseline.variables.items() ^ candidate.variables.items()):
        if baseline.device == "cpu" and GPU_VARIABLE.fullmatch(name):
            raise InputError(f"The arms differ in {name}, which has no effect on a CPU. Use device=cuda.")
    for key in ("seed",) if baseline.held_out else ("steps", "seed"):
        if baseline.flags[key] != candidate.flags[key]:
            raise InputError(
                f"The arms differ in their {key} ({baseline.flags[key]} and {candidate.flags[key]}). "
                f"Set {key}=N for both."
            )


def _with_variation(config: Config, runs: list[RunSpec], settings: list[Settings]) -> list[RunSpec]:
    """Give the runs what differs between their replicates, and their caveats."""
    is_cpu = runs[0].device == "cpu"
    reruns_are_equal = is_cpu or any(
        arm_settings["debug.deterministic"] == "True" for arm_settings in settings
    )
    varied = config.vary or ("seed" if reruns_are_equal else "rounding")
    nudged = reruns_are_equal and varied == "rounding"
    built_in = {
        OWN_TOKENIZER: "a byte-level tokenizer",
        OWN_TEXT: "the English text embedded in Python's help",
    }
    used = [words for flag, words in built_in.items() if flag in runs[0].flags]
    replaced = f"torchtitan's debug assets (tests/assets) are not here, so the arms use {' and '.join(used)}."
    caveats = [*[replaced] * bool(used), *[_ON_A_CPU] * is_cpu, *[_NUDGED] * nudged]
    kind = cast(Literal["rounding", "seed"], varied)
    return [dataclasses.replace(run, varied=kind, nudged=nudged, caveats=caveats) for run in runs]
