"""A recipe's flags as a model config: what is kept, what is dropped and why, and what is still unknown."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING, OmegaConf

from twinrun.errors import InputError
from twinrun.frameworks.megatron.arms.flags import OWNED
from twinrun.frameworks.megatron.recipe.command_line import CALLERS_EXTRAS, TrainingCall, sort_arguments
from twinrun.frameworks.megatron.recipe.unknowns import OTHER_SOURCES, UNKNOWN
from twinrun.secrets import is_secret, scrub

_DROPPED = {
    **dict.fromkeys(OWNED, "twinrun sets these itself"),
    "log-interval": "twinrun sets these itself",
    "exit-interval": "use steps=N to stop early",
    **dict.fromkeys(("local-rank", "local_rank"), "the launcher sets these"),
}
# Variables that choose kernels or communication. Any other would tie the config to one machine.
_TRAINING_VARIABLE = re.compile(
    r"(CUDA_(?!VISIBLE)|CUBLAS_|CUDNN_|MAMBA_DET|NCCL_|NVTE_|PYTORCH_|TORCH_|UB_)\w+"
)
_INSTALLATION = re.compile(r".*_(VERSION|HOME|PATH|DIR|ROOT|ARCH_LIST|BUILD_\w+)")
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d{1,2})?")
_DIGIT_GROUPS = re.compile(r"(?<=\d)_(?=\d)")
_SHORTEST_SECRET = 12
_HEADER = """# @package _global_
defaults:
  - override /trainer: megatron
  - override /optimizer: recipe
  - _self_

"""


def is_training_variable(name: str) -> bool:
    return bool(_TRAINING_VARIABLE.fullmatch(name)) and not _INSTALLATION.fullmatch(name)


@dataclass
class Recipe:
    flags: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str | None] = field(default_factory=dict)
    """None for a variable that must be unset."""
    dropped: dict[str, list[str]] = field(default_factory=dict)
    """For each reason, what was dropped for it."""
    unresolved: dict[str, list[str]] = field(default_factory=dict)
    """For each shell variable without a known value, where it stood."""
    script: str | None = None
    """The Python file that it trains with, if the source names one."""
    notes: list[str] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list, repr=False)
    """The values of secret variables, which a flag with a harmless name may hold too."""

    @classmethod
    def of(cls, call: TrainingCall) -> "Recipe":
        recipe = cls(script=call.script)
        recipe.secrets = [value for name, value in call.exported.items() if value and is_secret(name)]
        recipe.add_flags(call.words)
        recipe.add_variables(call.exported)
        return recipe

    def add_flags(self, words: Iterable[str]) -> None:
        """Read a command line. Unknown flags are refused, since without them this is another recipe."""
        arguments = sort_arguments(words)
        for word in arguments.unread:
            names = UNKNOWN.findall(word)
            if word.startswith("--") or not CALLERS_EXTRAS.fullmatch(names[0]):
                raise InputError(
                    f"{scrub(names[0])} may hold flags, and the script alone does not tell which. Replace it "
                    f"with them, if any, in a copy. {OTHER_SOURCES}"
                )
            self._note_unknown(word, "the caller's own flags, taken to be none")
        for word in arguments.leading:
            self.drop(scrub(UNKNOWN.sub(r"\1", word)), "these are no flags")
        for name, values in arguments.flags.items():
            self.add_flag(name, values)

    def add_variables(self, exported: Mapping[str, str | None]) -> None:
        for name, value in exported.items():
            if is_secret(name) or (value and scrub(value) != value):
                self.drop(name, "secrets")
            elif not is_training_variable(name):
                self.drop(name, "variables that runs inherit from your shell instead")
            elif value is None:
                self.env[name] = None
            elif not self._note_unknown(value, f"{name}, which is left out"):
                self.env[name] = _escaped(value)

    def drop(self, what: str, reason: str) -> None:
        self.dropped.setdefault(reason, []).append(what)

    @property
    def missing(self) -> list[str]:
        """List the flags whose value the user has to give."""
        return [name for name, value in self.flags.items() if value == MISSING]

    @property
    def warnings(self) -> list[str]:
        found = [f"cannot resolve {name}, in: {'; '.join(at)}" for name, at in self.unresolved.items()]
        if not self.flags.keys() & {"global-batch-size", "step-batch-size-schedule"}:
            found.append("No global batch size is given, so launch will ask for +flags.global-batch-size=N.")
        return [*found, *self.notes]

    def yaml(self) -> str:
        model = {"flags": self.flags, **({"env": self.env} if self.env else {})}
        return _HEADER + OmegaConf.to_yaml({"model": model})

    def add_flag(self, name: str, values: list[str]) -> None:
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise InputError(f"`{scrub(f'--{name}')}` is no flag. Check the quotes and blanks around it.")
        # Other names would have their underscores read as hyphens.
        key = f"--{name}" if "_" in name else name
        is_known = not self._note_unknown(" ".join(values), f"--{name}")
        if is_secret(name) or any(map(self._holds_a_secret, values)):
            self.drop(f"--{name}", "secrets")
        elif name in _DROPPED:
            self.drop(f"--{name}", _DROPPED[name])
        elif not is_known:
            self.flags[key] = MISSING
        else:
            is_count = name.endswith(("-samples", "-iters", "-size"))
            typed = [_as_yaml_value(_DIGIT_GROUPS.sub("", value) if is_count else value) for value in values]
            self.flags[key] = typed if len(typed) > 1 else next(iter(typed), True)

    def _holds_a_secret(self, value: str) -> bool:
        known = (text for text in self.secrets if len(text) >= _SHORTEST_SECRET and not UNKNOWN.search(text))
        return scrub(value) != value or any(secret in value for secret in known)

    def _note_unknown(self, text: str, place: str) -> bool:
        """Record where the text's unknown shell variables stood, and tell whether it has any."""
        for name in UNKNOWN.findall(text):
            self.unresolved.setdefault(scrub(name), []).append(place)
        return bool(UNKNOWN.search(text))


def _as_yaml_value(value: str) -> int | float | str:
    if not (number := _NUMBER.fullmatch(value)):
        return _escaped(value)
    return float(value) if number[2] or number[3] else int(value)


def _escaped(value: str) -> str:
    """Escape `${...}`, which OmegaConf would expand."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
