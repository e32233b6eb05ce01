"""What a launch is about to do, before it spends anything."""

from dataclasses import dataclass, field

from twinrun.formats.audit import Audit


@dataclass(frozen=True, kw_only=True)
class ComparisonPreview:
    title: str
    notes: list[str]
    baseline: str
    candidate: str
    differences: list[tuple[str, str, str]]
    """Each resolved setting in which the arms differ, with the baseline's value and the candidate's."""
    audit: Audit | None


@dataclass(frozen=True, kw_only=True)
class Preview:
    comparisons: list[ComparisonPreview]
    cost: list[str]
    """Sentences on the nodes and GPU-hours, where the cluster counts them."""


@dataclass(frozen=True)
class RunPreview:
    title: str
    command: str


@dataclass(frozen=True, kw_only=True)
class DryRun:
    """Exactly what would start, in order: commands on this machine, or job scripts."""

    commands: list[RunPreview] = field(default_factory=list)
    scripts: list[list[str]] = field(default_factory=list)
    """The lines of each."""
    refusal: str | None = None
    """Why a real launch would be refused, if it would."""
    summary: str = ""
