"""Check that two arms start from the same weights and see the same data. Otherwise there is no verdict."""

from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import FINGERPRINTS, ExperimentFolder
from twinrun.frameworks.trainers import trainer_of
from twinrun.launch.plan.experiment import Experiment


def check_run(run: RunSpec, experiment: Experiment, folder: ExperimentFolder) -> None:
    """Hold one run to its partner and to the first pair, so that a mismatch costs no more steps."""
    for each in experiment.comparisons:
        for pair in zip(each.baseline, each.candidate, strict=True):
            if run.id in (pair[0].id, pair[1].id):
                check_fingerprints(each.name, [*each.runs(1), *pair], folder)


def check_fingerprints(
    comparison: str, runs: list[RunSpec], folder: ExperimentFolder, *, until: int | None = None
) -> None:
    """Compare what these runs of a comparison have measured so far. Runs with one seed must all agree.

    At an early look, the data is that of the steps `until` the look.
    """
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
                    "not be the change's alone. Set what decides that for both arms, not for one."
                )
