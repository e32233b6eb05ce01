"""Take away what a finding does not need, to get the smallest command that shows it."""

import contextlib
import re
from pathlib import Path

from twinrun.errors import TwinrunError
from twinrun.formats.diff import Diff
from twinrun.formats.tensor_names import pattern
from twinrun.frameworks.protocol import LiveDiffing
from twinrun.frameworks.trainers import trainer_named
from twinrun.processes.workers import Workers, started
from twinrun.workflows.diff import diff
from twinrun.workflows.question import one_comparison

# Without any other override, a default would take its place, and that is no smaller.
_SETS_A_FLAG = re.compile(r"\+*(\w+\.)?(flags|env)\.")


def reduced_diff(
    *overrides: str, config_dir: str | Path | None = None, workers: Workers | None = None
) -> Diff:
    """Drop each flag and kind of parallelism in turn, as long as the first finding stays."""
    with started(workers) as running:
        kept = list(overrides)
        result = first = diff(*kept, config_dir=config_dir, workers=running)

        def attempt(fewer: list[str]) -> None:
            nonlocal kept, result
            # Megatron refuses many a flag without another, which is then needed.
            with contextlib.suppress(TwinrunError):
                if _shows_again(first, tried := diff(*fewer, config_dir=config_dir, workers=running)):
                    kept, result = fewer, tried

        if first.stage:
            for override in filter(_SETS_A_FLAG.match, reversed(overrides)):
                attempt([other for other in kept if other != override])
            config = one_comparison(kept, config_dir)
            trainer = trainer_named(config.trainer.name)
            for more in trainer.smaller_layouts(config) if isinstance(trainer, LiveDiffing) else ():
                attempt([*kept, *more])
    return result


def _shows_again(first: Diff, tried: Diff) -> bool:
    return tried.stage == first.stage and pattern(first.parameters[0]) in map(pattern, tried.parameters)
