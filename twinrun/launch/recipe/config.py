"""A recipe's flags as a model config: what is kept, what is dropped and why, and what is still unknown."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING, OmegaConf

from twinrun.launch.flags import OWNED
from twinrun.launch.recipe.shell_words import UNKNOWN
from twinrun.secrets import is_secret, scrub

_DROPPED = {
    **dict.fromkeys(OWNED, "twinrun sets these itself"),
    "log-interval": "twinrun sets these itself",
    "exit-interval": "use steps=N to stop early",
    **dict.fromkeys(("local-rank", "local_rank"), "the launcher sets these"),
}
# Variables that choose kernels or communication. Any other would tie the config to one machine.
_TRAINING_VARIABLE = re.compile(
    r"(CUDA_(?!VISIBLE|HOME|PATH)|CUBLAS_|CUDNN_(?!PATH)|MAMBA_DET|NCCL_|NVTE_|PYTORCH_|TORCH_|UB_)\w+"
)
_MORE_FLAGS = re.compile(r"\$[@*]|\$\w*(args?|opts|options|flags)\w*", re.IGNORECASE)
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d{1,2})?")
_HEADER = """# @package _global_
defaults:
  - override /trainer: megatron
  - override /optimizer: recipe
  - _self_

"""


@dataclass
class Recipe:
    flags: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    dropped: dict[str, list[str]] = field(default_factory=dict)
    """For each reason, what was dropped for it."""
    unresolved: dict[str, list[str]] = field(default_factory=dict)
    """For each shell variable without a known value, where it stood."""
    script: str | None = None
    """The Python file that it trains with, if the source names one."""
    notes: list[str] = field(default_factory=list)

    def add_flags(self, words: Iterable[str]) -> None:
        """Read a command line. As in Megatron, the last of a repeated flag wins."""
        given: dict[str, list[str]] = {}
        values: list[str] = []
        for word in words:
            whole_word = UNKNOWN.fullmatch(word)
            if word.startswith("--") and not UNKNOWN.search(word.partition("=")[0]):
                name, equals, value = word[2:].partition("=")
                values = given[name] = [value] if equals else []
            elif word.startswith("--") or (
                whole_word and (not given or _MORE_FLAGS.fullmatch(whole_word[1]))
            ):
                self._note_unknown(word, "further flags, which are left out")
                values = []
            elif given:
                values.append(word)
            else:
                self.drop(scrub(word), "these are no flags")
        for name, values in given.items():
            self.add_flag(name, values)

    def add_variables(self, exported: Mapping[str, str]) -> None:
        for name, value in exported.items():
            if is_secret(name) or scrub(value) != value:
                self.drop(name, "secrets")
            elif not _TRAINING_VARIABLE.fullmatch(name):
                self.drop(name, "variables that runs inherit from your shell instead")
            elif not self._note_unknown(value, f"{name}, which is left out"):
                self.env[name] = _as_text(value)

    def drop(self, what: str, reason: str) -> None:
        self.dropped.setdefault(reason, []).append(what)

    @property
    def missing(self) -> list[str]:
        """The flags whose value the user has to give."""
        return [name for name, value in self.flags.items() if value == MISSING]

    @property
    def warnings(self) -> list[str]:
        found = [f"cannot resolve {name}, in: {'; '.join(at)}" for name, at in self.unresolved.items()]
        if "global-batch-size" not in self.flags:
            found.append("No global batch size is given, so launch will ask for +flags.global-batch-size=N.")
        return [*found, *self.notes]

    def yaml(self) -> str:
        model = {"flags": self.flags, **({"env": self.env} if self.env else {})}
        return _HEADER + OmegaConf.to_yaml({"model": model})

    def add_flag(self, name: str, values: list[str]) -> None:
        # Other names would have their underscores read as hyphens.
        key = f"--{name}" if "_" in name else name
        is_known = not self._note_unknown(" ".join(values), f"--{name}")
        if is_secret(name) or any(scrub(value) != value for value in values):
            self.drop(f"--{name}", "secrets")
        elif name in _DROPPED:
            self.drop(f"--{name}", _DROPPED[name])
        elif not is_known:
            self.flags[key] = MISSING
        else:
            typed = [_typed(value) for value in values]
            self.flags[key] = typed if len(typed) > 1 else next(iter(typed), True)

    def _note_unknown(self, text: str, place: str) -> bool:
        for name in UNKNOWN.findall(text):
            self.unresolved.setdefault(scrub(name), []).append(place)
        return bool(UNKNOWN.search(text))


def _typed(value: str) -> int | float | str:
    if not (number := _NUMBER.fullmatch(value)):
        return _as_text(value)
    return float(value) if number[2] or number[3] else int(value)


def _as_text(value: str) -> str:
    """OmegaConf would expand `${...}`."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
