"""Which stored runs still answer what a launch asks. The others are stale, and are trained again."""

import fnmatch
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from twinrun.errors import InputError
from twinrun.formats.recording import index_files, read_index
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder, RunFolder
from twinrun.frameworks import revisions
from twinrun.frameworks.trainers import trainer_of
from twinrun.harness.witness.sitecustomize import digest
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.plan.inheritance import ABSENT, Inheritance
from twinrun.launch.runs.folders import has_ended
from twinrun.launch.runs.ingredients import MIXED, Ingredients, Present

_SUBJECTS = {
    "variables": "{}",
    "flags": "what {} names",
    "packages": "the package {}",
    "files": "{}",
    "images": "what is installed in {}",
}
_MOST_NAMED = 3


@dataclass(frozen=True)
class Stale:
    run: RunSpec
    why: str


def stale_runs(experiment: Experiment, folder: ExperimentFolder, smoke_steps: int = 0) -> list[Stale]:
    """Those with a result or a checkpoint that came from something else than they would run now."""
    present, runs = Present(experiment.inheritance), experiment.runs_and_preparations(smoke_steps)
    still_read = {run.init for run in runs if run.purpose == "train" and not has_ended(folder.run(run.id))}
    stale: dict[str, Stale] = {}
    damaged = set()
    for run in runs:
        stored, trainer = folder.run(run.id), trainer_of(run)
        if not (has_ended(stored) or trainer.saved_step(stored.checkpoints)):
            continue
        if changes := _changes(run, stored, present):
            why = _listed(changes)
        elif run.purpose == "train" and _recorded_steps(stored) < run.recorded_steps:
            why = "its first steps were not recorded"
        elif run.init in stale and (run.init not in damaged or run.purpose == "check"):
            why = "the init that it started from is made again"
        elif run.id in still_read and has_ended(stored) and not trainer.can_load(stored.checkpoints):
            why = "its checkpoint is damaged or gone"
            damaged.add(run.id)
        else:
            continue
        stale[run.id] = Stale(run, why)
    return list(stale.values())


def explain(stale: Sequence[Stale]) -> Iterator[str]:
    """One line for each cause."""
    names = defaultdict(list)
    for each in stale:
        names[each.why].append(each.run.name)
    for why, runs in names.items():
        yield f"Not reusing {_listed(list(dict.fromkeys(runs)))}: {why}. The old folders are kept."


def check_alike(
    comparison: str, runs: Sequence[RunSpec], experiment: Experiment, folder: ExperimentFolder
) -> None:
    """Refuse runs between or during which an ingredient changed. Only the run folders are consulted."""
    seen: dict[object, tuple[str, str]] = {}
    for run in runs:
        for kind, name, value in (Ingredients.load(folder.run(run.id)) or Ingredients()).entries():
            if kind == "files" and name.startswith("/") and not _is_ignored(name, experiment.inheritance):
                _refuse_the_working_tree(comparison, run, Path(name), value)
            # Each arm may have its own packages, its own Megatron and its own flags.
            is_shared = kind in ("variables", "images") or name.startswith("/")
            scope = (run.env.get("PYTHONPATH"), run.container) if kind == "packages" else is_shared or run.arm
            other, expected = seen.setdefault((kind, name, scope), (run.name, value))
            if (value == MIXED or value != expected) and not _is_ignored(name, experiment.inheritance):
                when = f"while {run.name} trained" if value == MIXED else f"between {other} and {run.name}"
                again = " with fresh=true" * (kind == "images")
                raise InputError(
                    f"{comparison}: no verdict, because {_SUBJECTS[kind].format(name)} changed {when}. "
                    f"Launch again{again}. If it cannot matter, add it to cluster.ignore_changes."
                )


def caveats(runs: Sequence[RunSpec], experiment: Experiment, folder: ExperimentFolder) -> Iterator[str]:
    """What a reader of the verdict should know of the runs' reuse."""
    if ignored := experiment.inheritance.ignore_changes:
        yield f"Runs were not held to the same {', '.join(ignored)} (cluster.ignore_changes)."
    unrecorded = [run.name for run in runs if not folder.run(run.id).ingredients.exists()]
    # An experiment that is as old as its runs has reused nothing unchecked.
    if unrecorded and experiment.inheritance.site_folders:
        yield (
            f"An earlier twinrun trained {_listed(unrecorded)}, and did not record the packages, files and "
            "variables that went in. If any has changed since, launch with fresh=true."
        )


def _refuse_the_working_tree(comparison: str, run: RunSpec, file: Path, as_read: str) -> None:
    if (own := revisions.version_in(Path(run.code.path), file)) and digest(own) != as_read:
        raise InputError(
            f"{comparison}: no verdict, because {run.name} read {file} from the working tree, and "
            f"{run.code.name} has another version of it. Name it, and its folder on PYTHONPATH, by a "
            "relative path: a run starts in its commit's own folder."
        )


def _changes(run: RunSpec, stored: RunFolder, present: Present) -> list[str]:
    if (recorded := Ingredients.load(stored)) is None:
        # An arm names its own PYTHONPATH in order to test the code there.
        return ["nothing records what it imported from its PYTHONPATH"] * ("PYTHONPATH" in run.env)
    then, now = (
        {(kind, name): value for kind, name, value in each.entries()}
        for each in (recorded, present.of(recorded, run))
    )
    changes = []
    for kind, name in then | now:
        old, new = then.get((kind, name), ABSENT), now.get((kind, name), ABSENT)
        if (old != new or old == MIXED) and not _is_ignored(name, present.inheritance):
            subject = _SUBJECTS[kind].format(name)
            if old == MIXED:
                changes.append(f"{subject} {MIXED}")
            elif kind in ("variables", "packages"):
                changes.append(f"{subject} was {old} and is now {new}")
            else:
                changes.append(f"{subject} {'is gone' if new == ABSENT else 'has changed'}")
    return changes


def _recorded_steps(stored: RunFolder) -> int:
    """As many as were asked for."""
    files = index_files(stored.recording)
    return read_index(files[0])[0].steps if files else 0


def _is_ignored(name: str, inheritance: Inheritance) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in inheritance.ignore_changes)


def _listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return f"{', '.join(items[:_MOST_NAMED])}{more}"
