"""Which stored runs still answer what a launch asks. The others are stale, and are trained again."""

import fnmatch
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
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
from twinrun.launch.plan.inheritance import ABSENT, ALL_VARIABLES, Inheritance
from twinrun.launch.runs.folders import has_ended
from twinrun.launch.runs.ingredients import MIXED, Ingredients, Present

_SUBJECTS = {
    "variables": "{}",
    "environment": "{}",
    "links": "{}",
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
    """Find the runs whose result or checkpoint came from other inputs than they would have now."""
    present, runs = Present(experiment.inheritance, folder), experiment.runs_and_preparations(smoke_steps)
    recorded = {run.id: Ingredients.load(folder.run(run.id)) for run in runs}
    written = {path for known in recorded.values() if known for path in known.written}
    still_read = {run.init for run in runs if run.takes_steps and not has_ended(folder.run(run.id))}
    stale: dict[str, Stale] = {}
    damaged = set()
    for run in runs:
        stored, trainer = folder.run(run.id), trainer_of(run)
        if not (has_ended(stored) or trainer.saved_step(stored.checkpoints)):
            continue
        if changes := _changes(run, recorded[run.id], present, written):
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
    if unseen := sorted(present.on_nodes_only):
        logging.getLogger(__name__).info(
            f"Only the nodes have {_listed(unseen)}, so no change there would show."
        )
    return list(stale.values())


def explain(stale: Sequence[Stale]) -> Iterator[str]:
    """Yield one line for each cause."""
    names = defaultdict(list)
    for found in stale:
        names[found.why].append(found.run.name)
    for why, runs in names.items():
        yield f"Not reusing {_listed(list(dict.fromkeys(runs)))}: {why}. The old folders are kept."


def check_alike(
    comparison: str, runs: Sequence[RunSpec], experiment: Experiment, folder: ExperimentFolder
) -> None:
    """Refuse runs between or during which an ingredient changed. Only the run folders are consulted."""
    inheritance = experiment.inheritance
    recorded = [(run, Ingredients.load(folder.run(run.id)) or Ingredients()) for run in runs]
    for name, how in _shared_files(recorded, folder):
        if not _is_ignored(name, inheritance):
            raise InputError(
                f"{comparison}: no verdict, because {how}. Have each run keep it under {{out}} or by a "
                "relative path. If the arms are meant to share it, add it to cluster.ignore_changes."
            )
    written = {path for _, known in recorded for path in known.written}

    def refuse(kind: str, name: str, when: str) -> None:
        if not _is_ignored(name, inheritance):
            again = " with fresh=true" * (kind == "images")
            raise InputError(
                f"{comparison}: no verdict, because {_subject(kind, name)} changed {when}. "
                f"Launch again{again}. If it cannot matter, add it to cluster.ignore_changes."
            )

    seen: dict[object, tuple[str, str]] = {}
    listed: dict[str, tuple[str, dict[str, str]]] = {}
    for run, known in recorded:
        for kind, name, value in known.entries():
            if kind == "files" and name.startswith("/") and not _is_ignored(name, inheritance):
                _refuse_the_working_tree(comparison, run, Path(name), value)
            # Each arm may have its own packages, its own Megatron and its own flags.
            is_shared = kind in ("variables", "environment", "images") or name.startswith("/")
            scope = (run.env.get("PYTHONPATH"), run.container) if kind == "packages" else is_shared or run.arm
            other, expected = seen.setdefault((kind, name, scope), (run.name, value))
            if value == MIXED:
                refuse(kind, name, f"while {run.name} trained")
            elif _differ(value, expected) and name not in written:
                refuse(kind, name, f"between {other} and {run.name}")
            elif kind == "environment" and value != inheritance.exported.get(name, ABSENT):
                refuse(kind, name, f"after {run.name} was submitted")
        for path, stamps in known.listings.items():
            other, first = listed.setdefault(path, (run.name, stamps))
            for name, _, _ in _listing_changes(path, first, stamps, written):
                refuse("files", name, f"between {other} and {run.name}")


def caveats(runs: Sequence[RunSpec], experiment: Experiment, folder: ExperimentFolder) -> Iterator[str]:
    """Yield what a reader of the verdict should know of the runs' reuse."""
    if ignored := experiment.inheritance.ignore_changes:
        yield f"Runs were not held to the same {', '.join(ignored)} (cluster.ignore_changes)."
    records = filter(None, (Ingredients.load(folder.run(run.id)) for run in runs))
    for blind_spot in dict.fromkeys(known.blind_spot for known in records if known.blind_spot):
        yield (
            f"twinrun could not see all that the runs read outside their code, since {blind_spot}. "
            "No later launch will reuse them."
        )
    unrecorded = [run.name for run in runs if not folder.run(run.id).ingredients.exists()]
    # An experiment that is as old as its runs has reused nothing unchecked.
    if unrecorded and experiment.inheritance.site_folders:
        yield (
            f"An earlier twinrun trained {_listed(unrecorded)}, and did not record the packages, files and "
            "variables that went in. If any has changed since, launch with fresh=true."
        )


def _refuse_the_working_tree(comparison: str, run: RunSpec, file: Path, as_read: str) -> None:
    if (in_export := revisions.version_in(Path(run.code.path), file)) and digest(in_export) != as_read:
        raise InputError(
            f"{comparison}: no verdict, because {run.name} read {file} from the working tree, and "
            f"{run.code.name} has another version of it. Name it, and its folder on PYTHONPATH, by a "
            "relative path: a run starts in its commit's own folder."
        )


def _shared_files(
    recorded: Sequence[tuple[RunSpec, Ingredients]], folder: ExperimentFolder
) -> Iterator[tuple[str, str]]:
    """Yield each file that could hide the arms' difference since a run made it, such as a cache, and how."""
    writers, readers = defaultdict(list), defaultdict(set)
    for run, known in recorded:
        for path in known.written:
            writers[path].append(run)
    for run, known in recorded:
        for name, content in known.files.items():
            ways = map(str, (Path(name), *Path(name).parents)) if writers and content != ABSENT else ()
            for writer in (
                writer for way in ways for writer in writers.get(way, ()) if writer.arm != run.arm
            ):
                yield name, f"{run.name} read {name}, which {writer.name} wrote"
            readers[name, content].add(run.arm)
    for (name, content), arms in readers.items():
        if len(arms) > 1 and folder.cache_mark(name, content).exists():
            yield name, f"both arms read {name}, which an earlier run wrote"


def _changes(
    run: RunSpec, recorded: Ingredients | None, present: Present, written: Collection[str]
) -> list[str]:
    """Say what has changed since a run, apart from what the experiment's own runs have `written`."""
    if recorded is None:
        # An arm names its own PYTHONPATH in order to test the code there.
        return ["nothing records what it imported from its PYTHONPATH"] * ("PYTHONPATH" in run.env)
    is_unfinished = recorded.experiment == present.folder.path.name and not present.folder.result.exists()
    # A diff stores no result there.
    if recorded.blind_spot and (run.purpose == "record" or not is_unfinished):
        return [f"twinrun could not see what it read, since {recorded.blind_spot}"]
    current = present.of(recorded, run)
    then, now = (
        {(kind, name): value for kind, name, value in known.entries()} for known in (recorded, current)
    )
    changes = [(*key, then.get(key, ABSENT), now.get(key, ABSENT)) for key in then | now]
    for path, stamps in recorded.listings.items():
        changes += [
            ("files", *change) for change in _listing_changes(path, stamps, current.listings[path], written)
        ]
    return list(
        dict.fromkeys(
            _describe_change(kind, name, old, new)
            for kind, name, old, new in changes
            if (old != new or old == MIXED)
            and not (old == ABSENT and name in written)
            and not _is_ignored(name, present.inheritance)
        )
    )


def _listing_changes(
    folder: str, then: Mapping[str, str], now: Mapping[str, str], written: Collection[str]
) -> Iterator[tuple[str, str, str]]:
    """Yield the path of each entry that differs and that no run wrote, with its two stamps."""
    for name in sorted({name for name, _ in then.items() ^ now.items()}):
        if (path := f"{folder}/{name}") not in written:
            yield path, then.get(name, ABSENT), now.get(name, ABSENT)


def _differ(value: str, other: str) -> bool:
    """Tell whether two stamps of a file differ.

    Runs of 75bac48 know a large file without the time that follows its digest.
    """
    return value not in (other, other.partition("@")[0]) and value.partition("@")[0] != other


def _describe_change(kind: str, name: str, old: str, new: str) -> str:
    subject = _subject(kind, name)
    if old == MIXED:
        return f"{subject} {MIXED}"
    if kind in ("variables", "packages"):
        return f"{subject} was {old} and is now {new}"
    return f"{subject} {'is gone' if new == ABSENT else 'is new' if old == ABSENT else 'has changed'}"


def _subject(kind: str, name: str) -> str:
    if (kind, name) == ("environment", ALL_VARIABLES):
        return "the environment, all of which it reads,"
    return f"something in {name}" if name.endswith("/") else _SUBJECTS[kind].format(name)


def _recorded_steps(stored: RunFolder) -> int:
    """Return how many steps the recorder was asked for."""
    files = index_files(stored.recording)
    return read_index(files[0])[0].steps if files else 0


def _is_ignored(name: str, inheritance: Inheritance) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in inheritance.ignore_changes)


def _listed(items: Sequence[str]) -> str:
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return f"{', '.join(items[:_MOST_NAMED])}{more}"
