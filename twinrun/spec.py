"""What launch hands to the harness: everything needed to train one run."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

NUMERICS_REVISION = 1
"""Raised by any change to twinrun that alters a run's losses, so that older runs are not reused."""

Scalar = bool | int | float | str
Flags = dict[str, Scalar | list[Scalar]]
"""Megatron's flags without their dashes. True is a flag that takes no value."""
Device = Literal["cpu", "cuda"]


@dataclass(frozen=True, kw_only=True)
class Source:
    """A file or folder. Its digest, not its place, is part of a run's id."""

    name: str
    path: str
    digest: str


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    arm: str
    replicate: int
    flags: Flags
    env: dict[str, str]
    trainer: Literal["builtin"]
    ranks: Literal["real", "emulated"]
    device: Device
    world_size: int
    varied: Literal["rounding", "seed"]
    code: Source
    """The folder that holds `megatron/`."""
    pad_for_alignment: int | None
    data: Source
    versions: dict[str, str]
    """Of the packages, other than Megatron, that decide the arithmetic."""
    checkpoint_every: int

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        return cls(**{**content, "code": Source(**content["code"]), "data": Source(**content["data"])})

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def identity(self) -> dict[str, Any]:
        """All that decides the result. Names, paths and the checkpoint interval do not."""
        return {
            "numerics_revision": NUMERICS_REVISION,
            "replicate": self.replicate,
            "flags": self.flags,
            "env": self.env,
            "trainer": self.trainer,
            "ranks": self.ranks,
            "device": self.device,
            "world_size": self.world_size,
            "varied": self.varied,
            "code": self.code.digest,
            "pad_for_alignment": self.pad_for_alignment,
            "data": self.data.digest,
            "versions": self.versions,
        }

    @functools.cached_property
    def id(self) -> str:
        return digest_of(self.identity())

    @property
    def name(self) -> str:
        return f"{self.arm}-{self.replicate}"

    @property
    def processes(self) -> int:
        return self.world_size if self.ranks == "real" else 1


def digest_of(content: object) -> str:
    """A short, stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def command_line(flags: Flags) -> list[str]:
    """Flags as the words of Megatron's command line."""
    words: list[str] = []
    for name, value in flags.items():
        words.append(f"--{name}")
        if value is not True:
            words += [str(item) for item in (value if isinstance(value, list) else [value])]
    return words
