"""Check that two arms start from the same weights and see the same data. Otherwise there is no verdict."""

import contextlib
import functools
import math
import time
from pathlib import Path

from twinrun.configs import metrics
from twinrun.errors import InputError
from twinrun.formats.facts import JobFacts, compare_batches
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import FINGERPRINTS, ExperimentFolder, RunFolder
from twinrun.frameworks import equal_tokens
from twinrun.frameworks.trainers import trainer_of
from twinrun.launch.plan.experiment import Experiment

# The cores belong to the training.
_REST_FOR_EACH_SECOND_OF_CHECKING = 50


class LiveCheck:
    """Holds a run to its partner while it trains, so that a mismatch costs few steps."""

    def __init__(self, run: RunSpec, experiment: Experiment, folder: ExperimentFolder) -> None:
        self._run, self._experiment, self._folder = run, experiment, folder
        self._next_look = 0.0

    def poll(self) -> None:
        if (began := time.monotonic()) >= self._next_look:
            work = time.process_time()
            # A partner that starts again deletes its facts.
            with contextlib.suppress(FileNotFoundError):
                check_run(self._run, self._experiment, self._folder)
            self._next_look = began + _REST_FOR_EACH_SECOND_OF_CHECKING * (time.process_time() - work)


def facts_of(stored: RunFolder) -> JobFacts:
    """Return the facts of a run's steps so far. Only the lines that are new since the last call are read."""
    attempts = tuple(stored.attempts())
    return _facts(stored.recording, stored.exists() and stored.manifest().launched_at, attempts).refresh()


@functools.lru_cache(maxsize=16)
def _facts(recording: Path, *_: object) -> JobFacts:
    return JobFacts(recording)


def check_run(run: RunSpec, experiment: Experiment, folder: ExperimentFolder) -> None:
    """Hold one run to its partner and to the first pair, so that a mismatch costs no more steps."""
    for planned in experiment.comparisons:
        sets = planned.replicate_sets()
        for turn in zip(*(runs[-len(planned.baseline) :] for runs in sets), strict=True):
            if run.id in (partner.id for partner in turn):
                check_fingerprints(planned.name, [*planned.runs(1), *turn], folder)
        if planned.tuning and run.id in (tried.id for tried in planned.tuning.runs()):
            check_fingerprints(planned.name, planned.tuning.runs(), folder)


def check_fingerprints(
    comparison: str, runs: list[RunSpec], folder: ExperimentFolder, *, until: int | None = None
) -> None:
    """Compare what these runs of a comparison have measured so far. Runs with one seed must all agree.

    At an early look, the data is that of the steps `until` the look.
    """
    if runs and runs[0].purpose == "record":
        # `diff` reports what these differ in.
        return
    if runs and runs[0].held_out:
        _check_evaluations(comparison, runs, folder)
        return
    for baseline, candidate in zip(runs[::2], runs[1::2], strict=False):
        if not baseline.is_tuning_run:
            _check_batches(comparison, baseline, candidate, folder)
    seen: dict[tuple[str, object], tuple[str, str]] = {}
    for run in [*filter(None, (trainer_of(run).fingerprint_run(run) for run in runs)), *runs]:
        if not (stored := folder.run(run.id)).exists():
            continue
        manifest = stored.manifest()
        fingerprints = dict(manifest.fingerprints)
        if until and run.purpose == "train" and "data" in trainer_of(run).fingerprints:
            fingerprints.pop("data", None)
            if manifest.state != "diverged" or stored.last_step() > until:
                rows = [row for row in stored.metrics() if row["step"] <= until]
                fingerprints["data"] = trainer_of(run).data_fingerprint(run, rows)
        for kind, meaning in FINGERPRINTS.items():
            if (fingerprint := fingerprints.get(kind)) is None:
                is_due = run.purpose == "train" and kind in trainer_of(run).fingerprints
                if is_due and (manifest.state == "finished" or (until and manifest.state == "paused")):
                    raise InputError(
                        f"{stored.path} has no {kind} fingerprint. Train it again with fresh=true."
                    )
                continue
            group = kind, trainer_of(run).fingerprint_group(run, kind)
            other, expected = seen.setdefault(group, (run.name, fingerprint))
            if fingerprint != expected:
                raise InputError(
                    f"{comparison}: no verdict, because {other} and {run.name} did not {meaning} "
                    f"({kind} fingerprints {expected} and {fingerprint}). A difference in their loss would "
                    "not be the change's alone. Set what decides that for both arms, or add ablation=true "
                    "if that is the change."
                )


def _check_batches(comparison: str, baseline: RunSpec, candidate: RunSpec, folder: ExperimentFolder) -> None:
    ours, theirs = (facts_of(folder.run(run.id)) for run in (baseline, candidate))
    if (step := compare_batches(ours, theirs).first_different) is None:
        return
    resumes = [run.resume_at for run in (baseline, candidate) if run.resume_at and run.resume_at < step]
    advice = (
        f"The resume after step {resumes[0]} does not bring back its place in the data."
        if resumes
        else "Seed the order of the data alike in both arms, or add ablation=true if that is the change."
    )
    raise InputError(
        f"{comparison}: no verdict, because {baseline.name} and {candidate.name} did not "
        f"{FINGERPRINTS['data']}: they trained on other tokens at step {step}. A difference in their loss "
        f"would not be the change's alone. {advice}"
    )


def _check_evaluations(comparison: str, runs: list[RunSpec], folder: ExperimentFolder) -> None:
    """Hold the finished runs of an ablation to a last evaluation, after equally many tokens."""
    finished = [
        run
        for run in runs
        if folder.run(run.id).exists() and folder.run(run.id).manifest().state == "finished"
    ]
    ends = [_last_evaluation(comparison, run, folder) for run in finished]
    axis = next(axis for axis in ("tokens", "samples", "share") if all(axis in end for end in ends))
    for run, end in zip(finished[1:], ends[1:], strict=True):
        # A loop that counts from 0 is a step ahead of its log.
        one_step = max(row[axis] / max(row["step"], 1) for row in (ends[0], end))
        if not math.isclose(ends[0][axis], end[axis], rel_tol=equal_tokens.TOLERANCE, abs_tol=one_step):
            ours, theirs = (
                f"{row[axis]:.0%} of its steps" if axis == "share" else f"{row[axis]:,.0f} {axis}"
                for row in (ends[0], end)
            )
            raise InputError(
                f"{comparison}: no verdict, because {finished[0].name} was last evaluated after {ours} and "
                f"{run.name} after {theirs}. Give the arms equal tokens, with arm.steps=N under "
                "trainer=command, and evaluate at the last step."
            )


def _last_evaluation(comparison: str, run: RunSpec, folder: ExperimentFolder) -> dict[str, float]:
    """Return how far the run had come then: its step, its share of all steps, and any counts."""
    rows = (stored := folder.run(run.id)).metrics()
    if not (steps := [row["step"] for row in rows if metrics.VALIDATION_LOSS in row]):
        raise InputError(
            f"{comparison}: no verdict, because {run.name} logged no validation loss, and an ablation is "
            f"judged on held-out data. Have it log one at its last step. Its run folder is {stored.path}"
        )
    end = {"step": steps[-1], "share": steps[-1] / run.last_step}
    for axis in ("tokens", "samples"):
        if counted := [row for row in rows if axis in row and 0 < row["step"] <= steps[-1]]:
            end[axis] = counted[-1][axis] * steps[-1] / counted[-1]["step"]
    return end
