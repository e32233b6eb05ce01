"""From command-line overrides to one typed config for each comparison."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.version import VersionBase
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from twinrun.configs import ablations
from twinrun.configs.limits import check_limits
from twinrun.configs.schema import UNKNOWN, Arm, Config
from twinrun.errors import InputError

MOST_COMPARISONS = 1000
_DEFAULT_ARM = "gtp64"

_PATH_KEY = re.compile(
    r"out|floor|branch_from|trainer\.script|cluster\.container\.image|.*\.(path|rev|held_out)"
)
# Whether a flag is set already is not for the user to know, so `+` makes no difference.
_OPEN_KEY = re.compile(r"\+*(\w+\.)?(flags|env|tune|sbatch|analysis_sbatch|srun)\..+")
_TEXT_KEY = re.compile(r"\+*trainer\.(command|log|pattern)")
_SIZED_KEY = re.compile(r"\+*(trainer\.config|(arm|baseline)\.model)")
_ARGS_KEY = re.compile(r"\+*((arm|baseline)\.(resume_)?)?args")
_ABLATION_KEY = re.compile(r"\+*(ablation|sizes|(arm|baseline)\.(optimizer|model))")
_ARGUMENT = re.compile(r"""\s*('(?:\\.|[^'])*'|"(?:\\.|[^"])*"|[^][,]*[^][,\s])\s*""")
# What users type, and the name that Hydra has for it.
_GROUP_KEYS = {
    "baseline": "arm@baseline",
    "arm.code": "+code@arm.code",
    "baseline.code": "+code@baseline.code",
}

# The store is shared with a caller that uses Hydra itself.
ConfigStore.instance().store(name="twinrun_schema", node=Config)


@dataclass(frozen=True)
class Composed:
    """An experiment as configured. A single comparison and a sweep are experiments too."""

    name: str
    shared: Config
    """Holds the settings that belong to the whole launch, such as `out`."""
    comparisons: dict[str, Config]
    contrasts: dict[str, list[str]]


def compose(overrides: Sequence[str], *, sweep: bool = False, config_dir: Path | None = None) -> Composed:
    with _hydra_errors(), _isolated_hydra():
        points = _expand(overrides, sweep=sweep)
        fixed = [_search_path(config_dir)]
        comparisons: dict[str, Config] = {}
        contrasts: dict[str, list[str]] = {}
        for label, chosen in points.items():
            shared = _config(fixed + chosen)
            for group in ("experiment", "trainer"):
                given = {_key(override) for override in chosen}
                if defaults := [
                    override for override in getattr(shared, group).overrides if _key(override) not in given
                ]:
                    chosen = [*map(_for_hydra, defaults), *chosen]
                    shared = _config(fixed + chosen)
            of_trainer = set(map(_for_hydra, shared.trainer.overrides))
            for name, comparison_overrides in shared.experiment.comparisons.items():
                _refuse_conflicts(
                    name,
                    [override for override in chosen if override not in of_trainer],
                    comparison_overrides,
                )
                comparisons |= _comparisons(
                    fixed + chosen + [*map(_for_hydra, comparison_overrides)], f"{name} {label}".strip()
                )
            for name, pair in shared.experiment.contrasts.items():
                if (
                    len(set(pair)) != 2
                    or len(pair) != 2
                    or not shared.experiment.comparisons.keys() >= set(pair)
                ):
                    raise InputError(f"The contrast `{name}` must name two of the experiment's comparisons.")
                if not comparisons.keys() >= {f"{part} {label}".strip() for part in pair}:
                    raise InputError(
                        f"The contrast `{name}` cannot be used with sizes. Sweep `model` instead."
                    )
                contrasts[f"{name} {label}".strip()] = [f"{part} {label}".strip() for part in pair]
            if not shared.experiment.comparisons:
                comparisons |= _comparisons(fixed + chosen, label, shared)
                # A caller that takes one comparison may read it from `shared`.
                shared = next(reversed(comparisons.values()))
    for config in comparisons.values():
        check_limits(config)
        ablations.check(config)
    beside = shared.baseline if shared.arm.optimizer or shared.baseline.optimizer else shared.optimizer
    default_name = "sweep" if len(points) > 1 else f"{shared.arm.name}-{beside.name}"
    return Composed(shared.experiment.name or default_name, shared, comparisons, contrasts)


def _comparisons(overrides: list[str], name: str, config: Config | None = None) -> dict[str, Config]:
    """Return the one comparison that these overrides make, or one for each size. `config` is theirs."""
    config = config or _config(overrides)
    ablations.check_sizes(config)
    # `{size}` in a command stands for the whole model, and in one arm's model for only that arm's.
    has_own_models = bool(config.arm.model) == bool(config.baseline.model)
    chooses_the_model = bool(config.sizes) and not (ablations.mentions_size(config) and has_own_models)
    if chooses_the_model:
        _refuse_fixed_models(config, overrides)
    made = {}
    for size in config.sizes or [""]:
        sized_overrides = [*overrides, f"model={quoted(size)}"] if chooses_the_model else overrides
        if ablations.has_own_change(config):
            sized_overrides = _with_the_baselines_layout(sized_overrides)
        sized = config if sized_overrides == overrides else _config(sized_overrides)
        sized = ablations.at_size(sized, size) if size else sized
        baseline, candidate = (_with_own_configs(arm, sized_overrides) for arm in (sized.baseline, sized.arm))
        sized = ablations.with_defaults(dataclasses.replace(sized, baseline=baseline, arm=candidate))
        label = ablations.size_label(size) if size else ""
        made[(name or f"{sized.arm.name} vs {sized.baseline.name}") + label] = sized
    return made


def _with_the_baselines_layout(overrides: list[str]) -> list[str]:
    """Replace the default candidate, which is a layout of its own, unless the user or a config chose one."""
    if "arm" in map(_key, overrides):
        return overrides
    choices = hydra.compose("config", overrides, return_hydra_config=True).hydra.runtime.choices
    return [f"arm={choices['arm@baseline']}", *overrides] if choices["arm"] == _DEFAULT_ARM else overrides


def _refuse_fixed_models(config: Config, overrides: list[str]) -> None:
    if not config.model.flags:
        raise InputError(f"The sizes would not differ. Put {ablations.SIZE} into trainer.command or args.")
    fixed = [
        arm for arm in (config.baseline, config.arm) if arm.model and ablations.SIZE not in str(arm.model)
    ]
    if fixed or "model" in map(_key, overrides):
        raise InputError(
            "sizes chooses the model, so leave `model=` out. An arm's own model needs one for each size, as "
            f"in arm.model={ablations.SIZE}_deep."
        )


def _with_own_configs(arm: Arm, overrides: list[str]) -> Arm:
    """Replace the names of the arm's own optimizer and model with those configs."""
    by_group: Mapping[str, object] = {"optimizer": arm.optimizer, "model": arm.model}
    for group, name in by_group.items():
        if name is None:
            continue
        if not isinstance(name, str):
            raise InputError(f"An arm's {group} is the name of a config, as in arm.{group}=NAME, not {name}.")
        chosen = getattr(_config([*overrides, f"{group}={quoted(name)}"]), group)
        arm = dataclasses.replace(arm, **{group: dataclasses.replace(chosen, name=chosen.name or name)})
    return arm


@contextlib.contextmanager
def _isolated_hydra() -> Iterator[None]:
    """Give the block a Hydra of its own.

    Hydra has one state for the whole process. A caller that uses it too gets its own back.
    """
    theirs, base, job = (
        GlobalHydra.instance().hydra,
        VersionBase.instance().getbase(),
        JobRuntime().conf.copy(),
    )
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_module("twinrun.configs", version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra, JobRuntime().conf = theirs, job
        VersionBase.instance().version_base = base


def _config(overrides: list[str]) -> Config:
    """Compose one config. `check` and `bisect` ask for the same one many times."""
    # A user's own files and variables may have changed since the last time.
    may_change = overrides[0] != _search_path(None) or any("${" in override for override in overrides)
    return _composed(*overrides) if may_change else copy.deepcopy(_composed_once(*overrides))


def _composed(*overrides: str) -> Config:
    # Hydra lets `+key=value` add any key. Merging into the schema again refuses those it lacks.
    composed = cast(dict[str, Any], OmegaConf.to_container(hydra.compose("config", list(overrides))))
    # `audit`, `diff` and `shrink` do without a recipe's paths, so a flag may still lack its value.
    recipe = composed["model"]["flags"]
    recipe |= {name: UNKNOWN for name, value in recipe.items() if value == MISSING}
    for holder in (composed, composed["arm"], composed["baseline"]):
        holder["tune"] = dict(_flatten_grids(holder["tune"]))
    return cast(Config, OmegaConf.to_object(OmegaConf.merge(Config, composed)))


_composed_once = functools.lru_cache(_composed)


def _flatten_grids(grids: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each grid under its dotted name.

    Hydra reads the dot in a trainer's own name for a setting, such as `optimizer.lr`, as nesting.
    """
    for name, values in grids.items():
        if isinstance(values, dict):
            yield from _flatten_grids(values, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", values


def _expand(overrides: Sequence[str], *, sweep: bool) -> dict[str, list[str]]:
    """Return the overrides of each point of a sweep, under a label that names what was swept."""
    axes = []
    for typed in overrides:
        override = OverridesParser.create().parse_overrides([_for_hydra(typed)])[0]
        key = typed.partition("=")[0]
        if not override.is_sweep_override():
            axes.append([("", cast(str, override.input_line))])
        elif not sweep:
            raise InputError(f"`{typed}` has several values. Add -m to sweep over them, or quote the value.")
        elif key in ("out", "dry_run", "fresh", "wait") or not override.is_discrete_sweep():
            raise InputError(f"`{typed}` cannot be swept. Give it one value.")
        else:
            values = itertools.islice(override.sweep_string_iterator(), MOST_COMPARISONS + 1)
            axes.append([(_label(key, value), f"{override.get_key_element()}={value}") for value in values])
    if not 0 < math.prod(map(len, axes)) <= MOST_COMPARISONS:
        raise InputError(f"A sweep needs between 1 and {MOST_COMPARISONS} comparisons.")
    return {
        " ".join(label for label, _ in point if label): [override for _, override in point]
        for point in itertools.product(*axes)
    }


def _label(key: str, value: str) -> str:
    """Label a swept value as `key=value`, without the quotes that keep arguments text."""
    return f"{key}=" + (value.replace("'", "") if _ARGS_KEY.fullmatch(key) else value)


def _for_hydra(override: str) -> str:
    key, equals, value = override.partition("=")
    if not key.strip("+~"):
        raise InputError(f"`{override}` names no key. Write NAME=VALUE, with no space around the `=`.")
    # Hydra's grammar would read much of a path or a revision as syntax. Commas still make a sweep.
    if _PATH_KEY.fullmatch(key) and value not in ("", "null") and value[0] not in "'\"":
        paths = [value] if key == "out" or Path(value).exists() else value.split(",")
        value = ",".join(map(quoted, paths))
    is_text = _TEXT_KEY.fullmatch(key) or (_SIZED_KEY.fullmatch(key) and ablations.SIZE in value)
    if is_text and value not in ("", "null") and value[0] not in "'\"":
        value = quoted(value)
    if _ARGS_KEY.fullmatch(key) or key.lstrip("+") == "sizes":
        if not value.startswith("["):
            example = "small,large" if key.endswith("sizes") else "--lr,0.1"
            raise InputError(f"`{override}` must be a list, as in {key}=[{example}].")
        # Hydra would make numbers of them, and then spell `010` as `10` and `true` as `True`.
        value = _ARGUMENT.sub(lambda word: word[1] if word[1][0] in "'\"" else quoted(word[1]), value)
    if equals and (_OPEN_KEY.fullmatch(key) or _ARGS_KEY.fullmatch(key) or _ABLATION_KEY.fullmatch(key)):
        key = f"++{key.lstrip('+')}"
    return f"{_GROUP_KEYS.get(key, key)}{equals}{value}"


def quoted(text: str) -> str:
    return QuotedString(text.replace("${", r"\${"), Quote.single).with_quotes()


def _search_path(config_dir: Path | None) -> str:
    """List the user's configs before those of ours whose names, such as `small`, users have too."""
    if config_dir and not config_dir.is_dir():
        raise InputError(f"--config-dir: {config_dir} is not a folder.")
    folders = filter(None, (config_dir, Path(__file__).with_name("fallback")))
    return f"hydra.searchpath=[{','.join(quoted(f'file://{folder.resolve()}') for folder in folders)}]"


def _key(override: str) -> str:
    return _for_hydra(override).partition("=")[0].lstrip("+~")


def _refuse_conflicts(name: str, typed: list[str], from_experiment: list[str]) -> None:
    for key in sorted({*map(_key, typed)} & {*map(_key, from_experiment)}):
        raise InputError(f"The experiment's comparison `{name}` sets `{key}` itself. Leave `{key}=` out.")


@contextlib.contextmanager
def _hydra_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(_explain_hydra_error(error)) from None


def _explain_hydra_error(error: BaseException) -> str:
    message = str(error).partition("Config search path:")[0].partition("See https://")[0].strip()
    if unknown := re.match(r"(?:Could not override|Key) '([^']*)'(?:\.| not in)", message):
        key = unknown[1]
        return (
            f"Unknown key `{key}`. docs/launch.md and docs/trainers.md list the keys; "
            "a Megatron flag is +flags.NAME=VALUE."
        )
    if word := re.match(r"Error parsing override '([^=]*)'\s+missing EQUAL", message):
        return (
            f"`{word[1]}` is no override, which is written NAME=VALUE. To run your own script, give "
            "trainer=command trainer.command='python train.py' steps=N."
        )
    if isinstance(error, MissingMandatoryValue):
        return f"`{error.full_key}` has no value yet. Add {error.full_key}=VALUE, or edit its config."
    if isinstance(error.__cause__, OmegaConfBaseException):
        message += f": {str(error.__cause__).splitlines()[0]}"
    return re.sub(r"\s*\n\s*", "; ", message).replace(":;", ":")
