"""The result of a diff: the first stage at which two arms differ, and the tensors that do."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

Stage = Literal["init", "batch", "forward", "gradient", "clip", "update", "state"]
STAGES: tuple[Stage, ...] = get_args(Stage)
Cause = Literal[
    "token weights",
    "loss scale",
    "labels",
    "learning rate",
    "weight decay",
    "random state",
    "optimizer state",
    "lost gradients",
    "no gradient",
    "replicas",
]

_OF_A_WHOLE_TENSOR = ("step", "tolerance", "signature")


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A tensor that differs, or one block of the tensor before it in the list."""

    stage: Stage
    parameter: str
    block: str | None = None
    """Such as `q`, `shard 1`, or the optimizer's `exp_avg`."""
    relative_difference: float | None
    """The norm of the difference over the baseline's norm. None if that is not finite."""
    tolerance: float | None = None
    step: int | None = None
    """0 is before training. A block has None here, and no tolerance or signature."""
    signature: str | None = None
    """The pattern of the difference in words, where it has one."""
    cause: Cause | None = None

    @property
    def is_block(self) -> bool:
        return self.step is None

    def to_json(self) -> dict[str, Any]:
        left_out = _OF_A_WHOLE_TENSOR if self.is_block else ()
        return {key: value for key, value in dataclasses.asdict(self).items() if key not in left_out}


@dataclass(frozen=True, kw_only=True)
class StageSummary:
    """A size of None is not finite."""

    stage: Stage
    tensors: int
    bitwise_equal: int
    differing: int
    largest_within_tolerance: float | None
    nearest_to_tolerance: float
    """The largest share of its tolerance that a tensor which passed has used."""
    largest_tolerance: float | None


@dataclass(frozen=True)
class LayerSummary:
    """The tensors of one stage in one layer."""

    stage: Stage
    layer: str
    """Such as `decoder.layers.3`. Outside the layers, `embedding` or `other`."""
    tensors: int
    bitwise_equal: int
    differing: int


@dataclass(frozen=True)
class Shrunken:
    """One pass over a recipe that was made small."""

    layout: str
    changes: str


@dataclass(frozen=True, kw_only=True)
class Diff:
    baseline: str = "baseline"
    candidate: str = "candidate"
    stage: Stage | None
    """The first that differs."""
    findings: list[Finding]
    following: list[str] = field(default_factory=list)
    """Tensors of that stage which differ too, and seem only to inherit the error."""
    stages: list[StageSummary]
    layers: list[LayerSummary] = field(default_factory=list)
    """Of the last pass."""
    reproduce: str | None = None
    """A command that shows the findings again."""
    reruns: int = 0
    method: str = ""
    shrunken: list[Shrunken] = field(default_factory=list)
    packages: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Those that both arms imported in other versions, with the baseline's and the candidate's."""
    not_checked: list[str]
    incomplete: str | None = None
    """Why having no finding is no answer: gradients or updates could not be compared."""

    @property
    def parameters(self) -> list[str]:
        """The names in `findings`, each once."""
        return list(dict.fromkeys(finding.parameter for finding in self.findings))

    def also_not_checked(self, *gaps: str) -> "Diff":
        return dataclasses.replace(self, not_checked=list(dict.fromkeys([*self.not_checked, *gaps])))

    def to_json(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "findings": [finding.to_json() for finding in self.findings]}
