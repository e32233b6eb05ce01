"""What launch hands to the harness: everything needed to train one run."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

NUMERICS_REVISION = 1
"""Raised by any change to twinrun that alters a run's losses, so that older runs are not reused."""

Scalar = bool | int | float | str
Flags = dict[str, Scalar | list[Scalar]]
"""Megatron's flags without their dashes. True is a flag that takes no value."""
Values = dict[str, Scalar]
"""A value for each tuned setting."""
Device = Literal["cpu", "cuda"]
Settings = dict[str, str]
"""What a trainer makes of a run's flags, defaults included."""

SHARDS = "tensor-parallel-num-weight-shards"
"""The flag that asks for GTP."""
TUNING_REPLICATE = 2000
"""The number of every tuning run. No run that is judged has it."""
_SAMPLE_BYTES = 1 << 20
_NO_EFFECT = ("save-interval", "data-cache-path")


@dataclass(frozen=True, kw_only=True)
class Source:
    """A file or folder. Its digest, not its place, is part of a run's id."""

    name: str
    path: str
    digest: str


@dataclass(frozen=True, kw_only=True)
class HeldOut:
    """The data on which a run of an ablation is judged."""

    name: str
    bytes_per_token: float | None = None
    """Set where the arms' tokenizers differ, so that their losses can be had in bits per byte."""
    sequences: int = 0
    """The built-in trainer evaluates so many, of `length` bytes."""
    length: int = 0
    training_bytes: int | None = None
    """Where its training text ends, if the rest of that is held out."""


@dataclass(frozen=True, kw_only=True)
class ModelSize:
    parameters: int
    flops_per_token: float
    """In training."""


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    arm: str
    replicate: int
    flags: Flags
    env: dict[str, str]
    trainer: str
    """Its name in `frameworks/trainers.py`."""
    ranks: Literal["real", "emulated"]
    device: Device
    world_size: int
    varied: Literal["rounding", "seed", "unknown"]
    code: Source
    """The trainer's code. For Megatron, the folder that holds `megatron/`."""
    pad_for_alignment: int | None
    versions: dict[str, str]
    """Of the packages, other than Megatron, that decide the arithmetic."""
    last_step: int
    data: Source | None = None
    """The built-in trainer's text. The fields below are for `trainer=megatron`."""

    script: Source | None = None
    check_script: bool = True
    inputs: dict[str, str] = field(default_factory=dict)
    """A digest for each path among the flags."""
    init: str | None = None
    """The id of the preparation that saved the initial weights."""
    branch: Source | None = None
    """The checkpoints of another run, to continue from `first_step`."""
    first_step: int = 0
    purpose: Literal["train", "preflight", "init", "check", "smoke", "record"] = "train"
    """A `record` run is one of `diff`'s. The others are preparations, which come before the real runs."""
    container: Source | None = None
    """The image in which the ranks run on a cluster, under either trainer."""
    stand_in: bool = False
    """On a CPU, Megatron needs the stand-ins for Transformer Engine and the other GPU libraries."""
    nudged: bool = False
    """Its initial weights are moved as rounding would move them, since nothing else may vary."""
    unset: list[str] = field(default_factory=list)
    """The variables that its ranks must not inherit."""
    rounded_fingerprint: bool = False
    """The built-in trainer fingerprints its init in bf16, since the arms differ in precision."""
    words: list[str] = field(default_factory=list)
    """The command line of a trainer other than Megatron, before anything is filled in."""
    recorded_steps: int = 0
    """How many of its first steps the recorder sketches. That changes no result, so the id leaves it out."""
    first_recorded_step: int = 1
    """This and the next two are for a `record` run, which stops after its recorded steps."""
    rerun: int = 0
    """Above 0, it is a rerun of the baseline with this seed for its nudge."""
    without_dropout: bool = False
    resume_at: int | None = None
    """The step at which it is stopped, and then resumed from its checkpoint."""
    resume_words: list[str] = field(default_factory=list)
    """What a command then gets after its `words`."""
    caveats: list[str] = field(default_factory=list)
    """How it differs from what was configured. Every answer about it says so."""
    pause_at: int | None = None
    """The step of an early look, at which it is to save and stop for now. The id leaves it out."""
    tuned: Values = field(default_factory=dict)
    """The values that tuning gave it. They are among its flags or words too."""
    held_out: HeldOut | None = None
    """Set in an ablation. Such a run draws its own initial weights, and need not match its partner."""
    held_out_text: Source | None = None

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        keys = ("code", "data", "script", "branch", "container", "held_out_text")
        sources = {key: Source(**content[key]) for key in keys if content.get(key)}
        held_out = content.get("held_out") and HeldOut(**content["held_out"])
        return cls(**{**content, **sources, "held_out": held_out})

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def identity(self) -> dict[str, Any]:
        """Return all that decides the result. Names, paths and the checkpoint interval do not."""

        def by_content(value: Any) -> Any:
            return list(map(by_content, value)) if isinstance(value, list) else self.inputs.get(value, value)

        return {
            "numerics_revision": NUMERICS_REVISION,
            "replicate": self.replicate,
            "flags": {
                name: by_content(value) for name, value in self.flags.items() if name not in _NO_EFFECT
            },
            "env": self.env,
            "trainer": self.trainer,
            "ranks": self.ranks,
            "device": self.device,
            "world_size": self.world_size,
            "varied": self.varied,
            "code": self.code.digest,
            "pad_for_alignment": self.pad_for_alignment,
            "versions": self.versions,
            "data": self.data and self.data.digest,
            "script": self.script and self.script.digest,
            "init": self.branch.digest if self.branch else self.init,
            **({"container": self.container.digest} if self.container else {}),
            **(
                {"stand_in": _stand_in_revision(self.flags)} if self.stand_in and self.device == "cpu" else {}
            ),
            **({"nudged": True} if self.nudged else {}),
            **({"words": self.words} if self.words else {}),
            **({"unset": self.unset} if self.unset else {}),
            **({"rounded_fingerprint": True} if self.rounded_fingerprint else {}),
            **self._held_out_identity(),
            **(
                {"resume": [self.resume_at, self.resume_words]} if self.resume_at and self.takes_steps else {}
            ),
            **({"record": self._record_identity()} if self.purpose == "record" else {}),
        }

    def _record_identity(self) -> list[int]:
        return [self.first_recorded_step, self.recorded_steps, self.rerun, self.without_dropout]

    def _held_out_identity(self) -> dict[str, Any]:
        """Return what the held-out text adds to the run's id.

        Other trainers than the built-in one have their evaluation among their flags or words.
        """
        if not ((held_out := self.held_out) and self.held_out_text):
            return {}
        return {
            "held_out": [
                self.held_out_text.digest,
                held_out.training_bytes,
                held_out.sequences,
                held_out.length,
            ]
        }

    @functools.cached_property
    def id(self) -> str:
        digest = digest_of(self.identity())
        return digest if self.purpose == "train" else f"{self.purpose}-{digest}"

    @property
    def is_tuning_run(self) -> bool:
        return self.replicate == TUNING_REPLICATE

    @property
    def name(self) -> str:
        if self.rerun and self.purpose == "record":
            return f"{self.arm}-rerun-{self.rerun}"
        if self.is_tuning_run and self.purpose == "train":
            return f"{self.arm} {spelled_values(self.tuned)}"
        return f"{self.arm}-{self.replicate if self.purpose == 'train' else self.purpose}"

    @property
    def seed(self) -> str:
        return str(self.flags["seed"])

    @property
    def seed_setting(self) -> "Settings":
        """Empty where the seed never reaches the trainer."""
        return {} if self.varied == "unknown" else {"seed": self.seed}

    @property
    def variables(self) -> dict[str, str]:
        """What it sets and what it unsets, for showing and comparing."""
        return dict.fromkeys(self.unset, "(unset)") | self.env

    @property
    def takes_steps(self) -> bool:
        """Whether it records its losses, and resumes from its checkpoints."""
        return self.purpose in ("train", "smoke", "record")

    @property
    def final_step(self) -> int:
        """The last step that it takes. A `record` run keeps the schedule of `last_step`, and stops sooner."""
        last_recorded = self.first_recorded_step + self.recorded_steps - 1
        return min(last_recorded, self.last_step) if self.purpose == "record" else self.last_step

    def stop_to_resume(self, steps_taken: int) -> int | None:
        """Return `resume_at`, if an attempt that starts after so many steps has yet to stop there."""
        return (
            self.resume_at
            if self.takes_steps and steps_taken < (self.resume_at or 0) < self.last_step
            else None
        )

    @property
    def next_stop(self) -> int:
        return self.pause_at or self.last_step

    @property
    def processes(self) -> int:
        return self.world_size if self.ranks == "real" and self.purpose != "preflight" else 1


def _stand_in_revision(flags: Flags) -> int:
    """Return the stand-ins' revision for a run's id.

    The first stand-ins never overwrote `main_grad`, which alters only the losses of a repeated layer.
    """
    return 2 if "mtp-use-repeated-layer" in flags else True


def named_apart(baseline: RunSpec, candidate: RunSpec) -> tuple[RunSpec, RunSpec]:
    """Rename the candidate if it has the baseline's name.

    Two arms of one name would be confused in every message.
    """
    if baseline.arm == candidate.arm:
        suffix = "again" if baseline.id == candidate.id else "changed"
        candidate = dataclasses.replace(candidate, arm=f"{candidate.arm}-{suffix}")
    return baseline, candidate


def spelled_values(values: Values) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def digest_of(content: object) -> str:
    """Return a short, stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def sampled_digest(path: Path) -> str:
    """Hash each file's size, first and last megabyte.

    Datasets and checkpoints are too large to read whole.
    """
    digest = hashlib.sha256()
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb") as opened:
                digest.update(opened.read(_SAMPLE_BYTES))
                size = opened.seek(0, os.SEEK_END)
                opened.seek(max(0, size - _SAMPLE_BYTES))
                digest.update(f"{size}".encode() + opened.read())
    return digest.hexdigest()[:16]


def command_line(flags: Flags) -> list[str]:
    """Spell flags as the words of Megatron's command line."""
    words: list[str] = []
    for name, value in flags.items():
        words.append(f"--{name}")
        if value is not True:
            words += [str(item) for item in (value if isinstance(value, list) else [value])]
    return words
