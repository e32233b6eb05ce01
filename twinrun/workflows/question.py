"""The two arms that `audit`, `diff`, `check` and `bisect` are asked about."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from twinrun.configs import ablations, metrics, spelling
from twinrun.configs.compose import Composed, compose
from twinrun.configs.schema import Config
from twinrun.errors import InputError
from twinrun.formats.spec import digest_of
from twinrun.frameworks import revisions

NO_CHANGE = (
    "The arms have the same code and settings, so no change would be tested. To test your edits against "
    "the last commit, add baseline.code.rev=HEAD. Or name the candidate's commit with arm.code.rev=REV, or "
    "its settings under `arm`."
)


def one_comparison(overrides: Sequence[str], config_dir: str | Path | None) -> Config:
    """Compose the config of two arms, and refuse an experiment of several comparisons."""
    return _only_comparison(compose(overrides, config_dir=Path(config_dir) if config_dir else None))


def _only_comparison(composed: Composed) -> Config:
    for key in filter(None, map(ablations.asking_key, composed.comparisons.values())):
        raise InputError(
            f"This command is for a change that should do nothing. For {key}, use `twinrun launch`."
        )
    if len(composed.comparisons) > 1:
        raise InputError(
            f"That experiment has {len(composed.comparisons)} comparisons, and this command takes one. "
            "Give its overrides, such as arm=gtp64 optimizer=muon."
        )
    (config,) = composed.comparisons.values()
    return config


_MOST_RUNS_ADDED = 6


@dataclass(frozen=True)
class Question:
    """Two arms, as overrides in which each branch and tag has become its commit's hash."""

    overrides: list[str]
    config_dir: Path | None
    config: Config

    @classmethod
    def of(cls, overrides: Sequence[str], config_dir: Path | None) -> "Question":
        """Refuse what no check could take, so that a slip of the keyboard costs nothing."""
        # Imported here, so that an audit or a live diff does not wait for the clusters.
        from twinrun.launch.clusters import checked_cluster

        composed = compose(overrides, config_dir=config_dir)
        config = _only_comparison(composed)
        metrics.declared(config)
        checked_cluster(composed)
        if config.dry_run:
            raise InputError("A dry run has no answer. Leave dry_run out, or use `twinrun launch`.")
        codes = {"code": config.code} | {
            f"{key}.code": revisions.code_of(config, arm)
            for key, arm in (("baseline", config.baseline), ("arm", config.arm))
            if arm.code.rev
        }
        pins = {f"{key}.rev": revisions.commit_of(code) for key, code in codes.items() if code.rev}
        if not {f"{key}={rev}" for key, rev in pins.items()} <= set(overrides):
            overrides = [*spelling.without(overrides, *pins), *(f"{key}={rev}" for key, rev in pins.items())]
            config = one_comparison(overrides, config_dir)
        return cls(list(overrides), config_dir, config)

    @property
    def commits(self) -> dict[str, str]:
        arms = {"baseline": self.config.baseline, "candidate": self.config.arm}
        return {role: rev for role, arm in arms.items() if (rev := revisions.code_of(self.config, arm).rev)}

    @property
    def words(self) -> list[str]:
        return [*(["--config-dir", str(self.config_dir)] if self.config_dir else []), *self.overrides]

    def with_overrides(self, *overrides: str) -> "Question":
        return Question.of([*self.overrides, *overrides], self.config_dir)

    @property
    def may_start_from_one_pair(self) -> bool:
        """Whether the user left the number of runs open, and twins could give the verdict."""
        config = self.config
        is_chosen = "replicates" in map(spelling.key_of, self.overrides)
        # The tolerances of recorded steps come from further runs of the baseline.
        can_judge = metrics.declared(config)[0] == metrics.LOSS and not config.record
        return (
            can_judge
            and not is_chosen
            and 1 < (config.max_replicates or config.replicates) <= _MOST_RUNS_ADDED
        )

    def from_one_pair(self) -> "Question":
        """Start from one pair where that may be, and add runs up to the configured number."""
        if not self.may_start_from_one_pair:
            return self
        most = [] if self.config.max_replicates else [f"max_replicates={self.config.replicates}"]
        return self.with_overrides("replicates=1", *most)

    def report_folder(self, command: str, *words: str) -> Path:
        """Return a folder under `out` that belongs to this question alone."""
        name = f"{command}-{digest_of([*self.words, *words])[:8]}"
        return Path(self.config.out).expanduser().resolve() / "reports" / name
