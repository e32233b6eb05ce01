"""A planned experiment: its runs and its declared analysis, stored before any run starts."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec, digest_of, file_digest
from twinrun.formats.store import ExperimentFolder
from twinrun.formats.stored_files import read_as, write_json, write_whole
from twinrun.frameworks.trainers import trainer_of
from twinrun.launch.plan.early_looks import EarlyLook
from twinrun.launch.plan.inheritance import Inheritance


@dataclass(frozen=True, kw_only=True)
class Analysis:
    """How a comparison will be judged. Choosing this after seeing the curves would bias the verdict."""

    window: str | None
    margin_pct: float
    floor: str | None
    replicates: int
    max_replicates: int
    floor_digest: str | None = None
    """Once declared, a floor is read from its copy in the experiment's folder."""
    metrics: list[str] = field(default_factory=lambda: ["loss"])
    early_looks: list[EarlyLook] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class WandbProject:
    """Where W&B shows the experiment."""

    mode: str
    project: str
    entity: str | None


@dataclass(frozen=True, kw_only=True)
class PlannedComparison:
    name: str
    baseline: list[RunSpec]
    """Every run that may be needed, up to `analysis.max_replicates`."""
    candidate: list[RunSpec]
    analysis: Analysis
    first_declared: Analysis
    """What the first launch of this experiment declared."""
    notes: list[str]
    """What the user should know before it runs."""

    def __post_init__(self) -> None:
        counts = {len(self.baseline), len(self.candidate), self.analysis.max_replicates}
        if len(counts) > 1 or not 1 <= self.analysis.replicates <= self.analysis.max_replicates:
            raise ValueError("the arms do not hold the declared number of runs")

    def runs(self, replicates: int) -> Iterator[RunSpec]:
        """The first runs of both arms, in pairs."""
        for pair in zip(self.baseline[:replicates], self.candidate, strict=False):
            yield from pair


@dataclass(frozen=True, kw_only=True)
class Experiment:
    name: str
    command: list[str]
    """The arguments of `twinrun launch` that made it."""
    launched_at: str
    comparisons: list[PlannedComparison]
    contrasts: dict[str, list[str]]
    mirror: WandbProject
    """Stored files have it under this name. Use `wandb`."""
    inheritance: Inheritance = field(default_factory=Inheritance)

    @property
    def wandb(self) -> WandbProject:
        return self.mirror

    def runs(self, replicates: Mapping[str, int] | None = None) -> list[RunSpec]:
        """Each run once, up to each comparison's number an arm; by default, all that may be needed.

        The arms take turns, so that a drift in the machine hits all of them alike.
        """
        turns = [
            (index // 2, run)
            for each in self.comparisons
            for index, run in enumerate(
                each.runs(replicates[each.name] if replicates else len(each.baseline))
            )
        ]
        first: dict[str, RunSpec] = {}
        for _, run in sorted(turns, key=lambda turn: turn[0]):
            first.setdefault(run.id, run)
        return list(first.values())

    def arms(self) -> list[RunSpec]:
        """The first run of each arm."""
        return self.runs({each.name: 1 for each in self.comparisons})

    def early_looks(self) -> list[EarlyLook]:
        """In their order. A comparison may lack one that would come too soon for it."""
        return sorted({look for each in self.comparisons for look in each.analysis.early_looks})

    def level_spent_early(self) -> float:
        """Of the 5 %. Looks that the first launch declared count too, since the runs may have had them."""
        firsts = {look for each in self.comparisons for look in each.first_declared.early_looks}
        return sum(look.level for look in firsts.union(self.early_looks()))

    def first_look(self) -> dict[str, int]:
        """Each comparison's runs an arm, before any are added."""
        return {each.name: each.analysis.replicates for each in self.comparisons}

    def next_look(self, replicates: Mapping[str, int], unclear: Collection[str]) -> dict[str, int]:
        """One more pair for each unclear comparison, and for those that a contrast pairs with it by seed."""
        paired = {each.name for each in self.comparisons if each.baseline[0].varied == "seed"}
        growing = set(unclear)
        while tied := [
            names
            for names in map(set, self.contrasts.values())
            if names & growing and names & paired - growing
        ]:
            growing.update(*tied)
        return {name: count + (name in growing) for name, count in replicates.items()}

    def check_contrasts(self) -> None:
        """Refuse, before training, a contrast of comparisons that could not be subtracted."""

        def terms(each: PlannedComparison) -> dict[str, object]:
            analysis, run = each.analysis, each.baseline[0]
            counts = {"replicates": analysis.replicates, "max_replicates": analysis.max_replicates}
            shared = {"vary": run.varied, "window": analysis.window, "margin": analysis.margin_pct}
            shared["metric"] = analysis.metrics[0]
            steps = {} if analysis.window else {"steps": run.last_step}
            return {**shared, **steps, **(counts if run.varied == "seed" else {})}

        by_name = {each.name: terms(each) for each in self.comparisons}
        for name, (first, second) in self.contrasts.items():
            for key, value in by_name[first].items():
                if value != (other := by_name[second].get(key)):
                    raise InputError(
                        f"The contrast {name} needs the same `{key}` in both its comparisons. "
                        f"It is {value} in {first} and {other} in {second}."
                    )

    def runs_and_preparations(self, smoke_steps: int = 0) -> list[RunSpec]:
        """All that may be needed, in the order in which they start."""
        return [*itertools.chain(*self.preparations()), *smoke_runs(self.arms(), smoke_steps), *self.runs()]

    def preparations(self, replicates: Mapping[str, int] | None = None) -> list[list[RunSpec]]:
        """The short runs that must end before `runs` start, phase by phase."""
        by_pair = (
            trainer_of(baseline).preparations(baseline, candidate)
            for each in self.comparisons
            for baseline, candidate in zip(
                each.baseline[: replicates[each.name] if replicates else None], each.candidate, strict=False
            )
        )
        return [
            list({run.id: run for runs in phase for run in runs}.values())
            for phase in itertools.zip_longest(*by_pair, fillvalue=list[RunSpec]())
        ]

    def folder(self, out: Path) -> ExperimentFolder:
        """Launches of the same arms share a folder, whatever analysis they declare."""
        arms = [[each.name, each.baseline[0].id, each.candidate[0].id] for each in self.comparisons]
        return ExperimentFolder.under(
            out, f"{re.sub(r'[^A-Za-z0-9_-]+', '_', self.name)[:80]}-{digest_of(arms)[:8]}"
        )

    @classmethod
    def load(cls, folder: ExperimentFolder) -> Self:
        return read_as(cls, folder.plan)

    def declare(self, folder: ExperimentFolder, *, anew: bool) -> Self:
        """Store this plan. Unless its runs are trained `anew`, remember what an earlier launch declared."""
        folder.path.mkdir(parents=True, exist_ok=True)
        analyses = firsts = [_with_its_floor_kept(each.analysis, folder) for each in self.comparisons]
        if folder.plan.exists() and not anew:
            firsts = [before.first_declared for before in self.load(folder).comparisons]
        comparisons = [
            dataclasses.replace(each, analysis=analysis, first_declared=first)
            for each, analysis, first in zip(self.comparisons, analyses, firsts, strict=True)
        ]
        declared = dataclasses.replace(self, comparisons=comparisons)
        # A result that is there answers the earlier plan.
        folder.result.unlink(missing_ok=True)
        write_json(folder.plan, dataclasses.asdict(declared))
        return declared


def smoke_runs(runs: Iterable[RunSpec], steps: int) -> list[RunSpec]:
    """Each run cut short, to try it on a cluster. None for 0 steps."""
    return [trainer_of(run).smoke(run, steps) for run in runs if steps]


def _with_its_floor_kept(analysis: Analysis, folder: ExperimentFolder) -> Analysis:
    if analysis.floor is None:
        return analysis
    digest = file_digest(Path(analysis.floor))
    write_whole(folder.floor(digest), Path(analysis.floor).read_bytes())
    return dataclasses.replace(analysis, floor_digest=digest)
