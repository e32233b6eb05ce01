"""The result of `bisect`: the commit, or the settings, that made a difference."""

from dataclasses import dataclass, field
from typing import Any, Literal

from twinrun.formats.check import Check, CheckName
from twinrun.formats.stored_files import as_json

Side = Literal["same", "differs", "unclear", "cannot run"]


@dataclass(frozen=True)
class Trial:
    """One commit, or one set of settings, against the baseline."""

    tried: str
    outcome: Side
    reason: str


@dataclass(frozen=True)
class Commit:
    hash: str
    subject: str


@dataclass(frozen=True, kw_only=True)
class Bisection:
    decided_by: CheckName
    """The cheapest check that tells the two ends apart. Every trial used it."""
    unfinished: str | None = None
    """Why the answer is not whole, and what to do about it."""
    notes: list[str] = field(default_factory=list)
    tensors: list[str] = field(default_factory=list)
    trials: list[Trial]
    check: Check | None = None
    """Of the commit against its parent, or of the guilty settings alone."""
    seconds: float

    def to_json(self) -> dict[str, Any]:
        return {**as_json(self), "check": self.check and self.check.to_json()}


@dataclass(frozen=True, kw_only=True)
class CommitBisection(Bisection):
    first_bad: str | None
    """None if more than one commit is left."""
    subject: str | None
    parent: str | None
    candidates: list[Commit]
    """The commits that may be the first to differ, oldest first."""
    good: str
    bad: str


@dataclass(frozen=True, kw_only=True)
class SettingsBisection(Bisection):
    settings: list[str] | None
    """Together they make the difference, and each is needed for it. None if that was not shown."""
    candidates: list[str]
    """The smallest set that was seen to make the difference."""
    other_causes: list[list[str]] = field(default_factory=list)
    """Further sets, each of which makes a difference of its own."""
    values: dict[str, tuple[str, str]]
    """Every setting in which the arms differ, with the baseline's value and the candidate's."""
