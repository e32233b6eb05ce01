"""A planned experiment: its runs and its declared analysis, stored before any run starts."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from twinrun.configs.ablations import size_label
from twinrun.configs.schema import MOST_REPLICATES
from twinrun.errors import InputError
from twinrun.formats.spec import ModelSize, RunSpec, digest_of, file_digest
from twinrun.formats.store import ExperimentFolder
from twinrun.formats.stored_files import read_as, write_json, write_whole
from twinrun.frameworks.trainers import trainer_of
from twinrun.launch.plan.early_looks import EarlyLook
from twinrun.launch.plan.grids import Point, Tuning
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
    """Every run that may be needed, up to `analysis.max_replicates`. With `tuning`, those of one point."""
    candidate: list[RunSpec]
    analysis: Analysis
    first_declared: Analysis
    """What the first launch of this experiment declared."""
    notes: list[str]
    """What the user should know before it runs."""
    size: str | None = None
    tuning: Tuning | None = None

    def __post_init__(self) -> None:
        counts = {len(self.baseline), len(self.candidate), self.analysis.max_replicates}
        if len(counts) > 1 or not 1 <= self.analysis.replicates <= self.analysis.max_replicates:
            raise ValueError("the arms do not hold the declared number of runs")

    @property
    def measures_only_noise(self) -> bool:
        """Whether the candidate's runs are further replicates of the baseline."""
        return not self.tuning and self.candidate[0].replicate != self.baseline[0].replicate

    def runs(self, replicates: int) -> Iterator[RunSpec]:
        """Yield the first runs of both arms, in pairs."""
        for pair in zip(self.baseline[:replicates], self.candidate, strict=False):
            yield from pair

    def at(self, baseline: Point, candidate: Point) -> Self:
        """Return the comparison of the arms at these points of their grids."""
        return dataclasses.replace(self, baseline=baseline.runs, candidate=candidate.runs)

    def replicate_sets(self) -> list[list[RunSpec]]:
        """Group all runs that may be needed, so that those of a group differ only as replicates do."""
        if not self.tuning:
            return [self.baseline, self.candidate]
        return [
            [*[point.tuning_run] * bool(grid.axes), *point.runs]
            for grid in self.tuning.grids
            for point in grid.points
        ]

    def preparations(self, runs: Iterable[RunSpec]) -> list[list[RunSpec]]:
        """Return the short runs that must end before these of its runs start, phase by phase."""
        first = self.tuning.baseline.points[0] if self.tuning else None
        anchors = [first.tuning_run, *first.runs] if first else self.baseline
        by_number = {anchor.replicate: anchor for anchor in anchors}

        def anchor_of(run: RunSpec) -> RunSpec:
            return by_number.get(run.replicate) or by_number[run.replicate - MOST_REPLICATES]

        return merged(trainer_of(run).preparations(anchor_of(run), run) for run in runs)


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
    model_sizes: dict[str, ModelSize] = field(default_factory=dict)
    """By the id of an arm's first run, in an ablation or with `sizes`, where the trainer can count them."""

    @property
    def wandb(self) -> WandbProject:
        return self.mirror

    def runs(self, replicates: Mapping[str, int] | None = None) -> list[RunSpec]:
        """Return each judged run once, up to each comparison's number an arm.

        By default this is all that may be needed, tuning included. The arms take turns, so that a drift in
        the machine hits all of them alike.
        """
        turns = [
            (-1 if run.is_tuning_run else index, run)
            for planned in self.comparisons
            for runs in ((planned.baseline, planned.candidate) if replicates else planned.replicate_sets())
            for index, run in enumerate(runs[: replicates[planned.name] if replicates else None])
        ]
        return _without_duplicates(run for _, run in sorted(turns, key=lambda turn: turn[0]))

    def fewest_runs(self) -> list[RunSpec]:
        """Return the runs of the given grids and of the first look."""
        tunings = [planned.tuning for planned in self.comparisons if planned.tuning]
        tuning_runs = [run for tuning in tunings for run in tuning.runs(only_given=True)]
        return _without_duplicates([*tuning_runs, *self.runs(self.first_look())])

    def at_its_costliest(self) -> Self:
        """Return a plan in which tuning tries every value, and chooses those whose runs are the longest."""

        def costliest(planned: PlannedComparison) -> PlannedComparison:
            if not planned.tuning:
                return planned
            baseline, candidate = (grid.with_the_costliest_runs() for grid in planned.tuning.grids)
            chosen = (next(point for point in grid.points if point.runs) for grid in (baseline, candidate))
            return dataclasses.replace(
                planned.at(*chosen), tuning=Tuning(baseline=baseline, candidate=candidate)
            )

        return dataclasses.replace(self, comparisons=list(map(costliest, self.comparisons)))

    def replicate_sets(self) -> list[list[RunSpec]]:
        return [runs for planned in self.comparisons for runs in planned.replicate_sets()]

    def arms(self) -> list[RunSpec]:
        """Return the run of each arm that starts first."""
        firsts = []
        for planned in self.comparisons:
            tuned = [grid.tuning_runs() for grid in planned.tuning.grids] if planned.tuning else [[], []]
            firsts += [(tuned[0] or planned.baseline)[0], (tuned[1] or planned.candidate)[0]]
        return _without_duplicates(firsts)

    def size_series(self) -> dict[str, list[PlannedComparison]]:
        """Group the comparisons that differ only in their size, under the name that they share."""
        series: dict[str, list[PlannedComparison]] = {}
        for planned in self.comparisons:
            if planned.size is not None:
                series.setdefault(planned.name.removesuffix(size_label(planned.size)), []).append(planned)
        return series

    def with_only(self, resolved: Collection[str]) -> Self:
        """Drop the points of each grid whose runs have no id among these."""

        def pruned(planned: PlannedComparison) -> PlannedComparison:
            if not planned.tuning:
                return planned
            baseline, candidate = (
                dataclasses.replace(
                    grid, points=[point for point in grid.points if point.runs[0].id in resolved]
                )
                for grid in planned.tuning.grids
            )
            return dataclasses.replace(planned, tuning=Tuning(baseline=baseline, candidate=candidate))

        return dataclasses.replace(self, comparisons=list(map(pruned, self.comparisons)))

    def early_looks(self) -> list[EarlyLook]:
        """List all early looks in order. A comparison may lack one that would come too soon for it."""
        return sorted({look for comparison in self.comparisons for look in comparison.analysis.early_looks})

    def level_spent_early(self) -> float:
        """Sum the share of the 5 % level that early looks spend.

        Of the 5 %. Looks that the first launch declared count too, since the runs may have had them.
        """
        firsts = {look for comparison in self.comparisons for look in comparison.first_declared.early_looks}
        return sum(look.level for look in firsts.union(self.early_looks()))

    def first_look(self) -> dict[str, int]:
        """Return each comparison's runs an arm, before any are added."""
        return {comparison.name: comparison.analysis.replicates for comparison in self.comparisons}

    def next_look(self, replicates: Mapping[str, int], unclear: Collection[str]) -> dict[str, int]:
        """Add a pair to each unclear comparison, and to those that a contrast pairs with it by seed."""
        paired = {
            comparison.name for comparison in self.comparisons if comparison.baseline[0].varied == "seed"
        }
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

        def terms(comparison: PlannedComparison) -> dict[str, object]:
            analysis, run = comparison.analysis, comparison.baseline[0]
            counts = {"replicates": analysis.replicates, "max_replicates": analysis.max_replicates}
            shared = {"vary": run.varied, "window": analysis.window, "margin": analysis.margin_pct}
            shared["metric"] = analysis.metrics[0]
            steps = {} if analysis.window else {"steps": run.last_step}
            return {**shared, **steps, **(counts if run.varied == "seed" else {})}

        by_name = {comparison.name: terms(comparison) for comparison in self.comparisons}
        for name, (first, second) in self.contrasts.items():
            for key, value in by_name[first].items():
                if value != (other := by_name[second].get(key)):
                    raise InputError(
                        f"The contrast {name} needs the same `{key}` in both its comparisons. "
                        f"It is {value} in {first} and {other} in {second}."
                    )

    def runs_and_preparations(self, smoke_steps: int = 0) -> list[RunSpec]:
        """Return all that may be needed, in the order in which they start."""
        return [*itertools.chain(*self.preparations()), *smoke_runs(self.arms(), smoke_steps), *self.runs()]

    def preparations(self, replicates: Mapping[str, int] | None = None) -> list[list[RunSpec]]:
        """Return the short runs that must end before `runs` start, phase by phase."""
        return merged(
            planned.preparations(
                planned.runs(replicates[planned.name])
                if replicates
                else itertools.chain(*planned.replicate_sets())
            )
            for planned in self.comparisons
        )

    def folder(self, out: Path) -> ExperimentFolder:
        """Return the experiment's folder.

        Launches of the same arms share a folder, whatever analysis they declare.
        """
        arms = [[planned.name, *_first_ids(planned)] for planned in self.comparisons]
        return ExperimentFolder.under(
            out, f"{re.sub(r'[^A-Za-z0-9_-]+', '_', self.name)[:80]}-{digest_of(arms)[:8]}"
        )

    @classmethod
    def load(cls, folder: ExperimentFolder) -> Self:
        return read_as(cls, folder.plan)

    def declare(self, folder: ExperimentFolder, *, anew: bool) -> Self:
        """Store this plan. Unless its runs are trained `anew`, remember what an earlier launch declared."""
        folder.path.mkdir(parents=True, exist_ok=True)
        analyses = firsts = [_store_floor(comparison.analysis, folder) for comparison in self.comparisons]
        if folder.plan.exists() and not anew:
            firsts = [before.first_declared for before in self.load(folder).comparisons]
        comparisons = [
            dataclasses.replace(comparison, analysis=analysis, first_declared=first)
            for comparison, analysis, first in zip(self.comparisons, analyses, firsts, strict=True)
        ]
        declared = dataclasses.replace(self, comparisons=comparisons)
        # A result that is there answers the earlier plan.
        folder.result.unlink(missing_ok=True)
        folder.diff.unlink(missing_ok=True)
        write_json(folder.plan, dataclasses.asdict(declared))
        return declared


def smoke_runs(runs: Iterable[RunSpec], steps: int) -> list[RunSpec]:
    """Return each run cut short, to try it on a cluster. None for 0 steps."""
    return [trainer_of(run).smoke(run, steps) for run in runs if steps]


def _first_ids(planned: PlannedComparison) -> list[str]:
    """Identify a comparison's arms in a way that does not change with the outcome of tuning."""
    if not planned.tuning:
        return [planned.baseline[0].id, planned.candidate[0].id]
    return [
        point.runs[0].id for grid in planned.tuning.grids for point in grid.points if grid.is_given(point)
    ]


def _without_duplicates(runs: Iterable[RunSpec]) -> list[RunSpec]:
    first: dict[str, RunSpec] = {}
    for run in runs:
        first.setdefault(run.id, run)
    return list(first.values())


def merged(preparations: Iterable[list[list[RunSpec]]]) -> list[list[RunSpec]]:
    """Join several lists of phases, with each run once."""
    phases = itertools.zip_longest(*preparations, fillvalue=list[RunSpec]())
    return [_without_duplicates(itertools.chain(*phase)) for phase in phases]


def _store_floor(analysis: Analysis, folder: ExperimentFolder) -> Analysis:
    if analysis.floor is None:
        return analysis
    digest = file_digest(Path(analysis.floor))
    write_whole(folder.floor(digest), Path(analysis.floor).read_bytes())
    return dataclasses.replace(analysis, floor_digest=digest)
