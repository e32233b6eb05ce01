"""Check that two arms start from the same weights and see the same data. Otherwise there is no verdict."""

from collections.abc import Mapping

from twinrun.errors import InputError
from twinrun.launch.experiment import PlannedComparison
from twinrun.launch.resolve import Settings
from twinrun.store import ExperimentFolder

_FINGERPRINTS = {"init": "start from the same weights", "data": "see the same data in the same order"}
_DECIDE_THE_DATA = ("seed", "global_batch_size", "seq_length", "train_iters", "train_samples")


def check_settings(comparison: PlannedComparison, settings: Mapping[str, Settings]) -> None:
    """Refuse, before training, arms whose fingerprints are sure to differ."""
    baseline, candidate = (settings[run.id] for run in comparison.runs(1))
    for name in _DECIDE_THE_DATA:
        if baseline.get(name) != candidate.get(name):
            raise InputError(
                f"{comparison.name}: the arms would not see the same data, since {name} is "
                f"{baseline.get(name)} in the baseline and {candidate.get(name)} in the candidate. "
                "Set it for both arms."
            )


def check_fingerprints(comparison: PlannedComparison, folder: ExperimentFolder, replicates: int) -> None:
    """Compare what the runs have measured so far. Runs with one seed must all agree."""
    seen: dict[tuple[str, object], tuple[str, str]] = {}
    for run in comparison.runs(replicates):
        if not (stored := folder.run(run.id)).exists():
            continue
        manifest = stored.manifest()
        for kind, meaning in _FINGERPRINTS.items():
            if (fingerprint := manifest.fingerprints.get(kind)) is None:
                if manifest.state == "finished":
                    raise InputError(
                        f"{stored.path} has no {kind} fingerprint. Train it again with fresh=true."
                    )
                continue
            other, expected = seen.setdefault((kind, run.flags["seed"]), (run.name, fingerprint))
            if fingerprint != expected:
                raise InputError(
                    f"{comparison.name}: no verdict, because {other} and {run.name} did not {meaning} "
                    f"({kind} fingerprints {expected} and {fingerprint}). A difference in their loss would "
                    "not be the change's alone. Set what decides that for both arms, not for one."
                )
