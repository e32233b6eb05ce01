"""What varied between replicates. Rounding noise is far smaller than seed noise and cannot stand for it."""

import re
from collections.abc import Sequence
from typing import cast, get_args

from twinrun.analysis.arguments import require_one_of
from twinrun.analysis.curves.run import Run
from twinrun.errors import InputError
from twinrun.formats.results import Varied

_FINGERPRINTS = {"twinrun.init_fingerprint": "initial weights", "twinrun.data_fingerprint": "data order"}
_SEED = re.compile(r"(.*[_.-])?seed", re.IGNORECASE)


def recorded(runs: Sequence[Run], key: str) -> set[str]:
    """Return the values that these runs record for a setting."""
    return {run.settings[key] for run in runs if run.settings.get(key)}


def emulated(runs: Sequence[Run]) -> bool:
    """Tell whether any of these runs was trained on emulated ranks."""
    return "emulated" in recorded(runs, "twinrun.ranks")


def seeds_of(run: Run) -> dict[str, str]:
    """Return the run's seeds or, if twinrun trained it, the fingerprints of its init and data."""
    return {key: run.settings[key] for key in _seed_settings([run])}


def what_varied(groups: Sequence[Sequence[Run]], declared: str | None) -> Varied:
    """Work out whether the replicates differ by seed or by rounding.

    What was declared, checked against what run folders record; failing both, what the logs' seeds say.
    """
    if declared is not None:
        require_one_of("What varied", declared, get_args(Varied))
    claims = {} if declared in (None, "unknown") else {declared: "it was declared"}
    guesses: dict[str, str] = {}
    for group in groups:
        chance = _seed_settings(group)
        several = any(len(recorded(group, key)) > 1 for key in chance)
        for run in group:
            kind = "seed" if several else run.settings.get("twinrun.varied")
            if kind in ("rounding", "seed"):
                claims.setdefault(kind, f"run {run.name!r} shows")
        if chance and not several and len(group) > 1 and not recorded(group, "twinrun.varied"):
            guesses.setdefault("rounding", f"run {group[0].name!r} shows")
    if declared != "seed":
        claims = guesses | claims
    if len(claims) > 1:
        raise InputError(
            f"These runs mix two kinds of noise: {claims['rounding']} that only rounding varied, and "
            f"{claims['seed']} that the seed did. Use replicates of one kind."
        )
    return cast(Varied, next(iter(claims), "unknown"))


def check_matching(
    baseline: Sequence[Run], candidate: Sequence[Run], varied: Varied, *, paired: bool
) -> list[str]:
    """Hold the runs' fingerprints and seeds to the design of the comparison."""
    if paired and len(baseline) != len(candidate):
        raise InputError(
            f"Paired arms need the same number of runs, in the same order of seeds: the baseline has "
            f"{len(baseline)} and the candidate {len(candidate)}."
        )
    warnings = []
    for key, what in _seed_settings([*baseline, *candidate]).items():
        ours, theirs = recorded(baseline, key), recorded(candidate, key)
        if varied == "rounding" and ours != theirs:
            raise InputError(
                f"Runs {baseline[0].name!r} and {candidate[0].name!r} differ in {what}, and the noise is "
                "rounding alone, so luck would pass for an effect. Match the arms, or vary the seed."
            )
        # No order would pair these. They are reported once, as not matched.
        if key == "twinrun.data_fingerprint" and ours.isdisjoint(theirs):
            continue
        if paired:
            warnings += [
                f"Runs {first.name!r} and {second.name!r} are paired but differ in {what}. Check their order."
                for first, second in zip(baseline, candidate, strict=True)
                if first.settings[key] != second.settings[key]
            ]
        elif len(ours) > 1 and ours == theirs:
            warnings = ["Both arms use the same seeds. Declaring them paired would sharpen the answer."]
    return warnings


def _seed_settings(runs: Sequence[Run]) -> dict[str, str]:
    """Return the seeds or fingerprints that all of these runs record, each with its name in words."""
    shared = sorted(key for key in runs[0].settings if all(run.settings.get(key) for run in runs))
    measured = {key: words for key, words in _FINGERPRINTS.items() if key in shared}
    return measured or {key: repr(key) for key in shared if _SEED.fullmatch(key)}
