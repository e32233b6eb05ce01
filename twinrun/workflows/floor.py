"""Measure the noise of reruns, and store it for later comparisons."""

from collections.abc import Sequence
from pathlib import Path

from twinrun.analysis.readers.arms import read_arms
from twinrun.analysis.stats.floor import Floor, noise_floor
from twinrun.analysis.stats.planning import POWER, Design
from twinrun.errors import InputError
from twinrun.formats.noise import FloorSummary
from twinrun.formats.results import Varied


def store_floor(
    sets: Sequence[Sequence[str]],
    out: Path,
    *,
    metric: str | None = None,
    pattern: str | None = None,
    stitch: bool = False,
    window: str | None = None,
    at: str | None = None,
    varied: Varied | None = None,
    paired: bool = False,
    absolute: bool = False,
) -> FloorSummary:
    """Each set is the logs of one recipe's reruns. The later options are those of `noise_floor`."""
    if not sets:
        raise InputError("Give 2 or more reruns of one recipe.")
    _check_destination(out)
    reruns = [runs for [runs] in read_arms(sets, [metric], pattern=pattern, stitch=stitch)]
    floor = noise_floor(reruns, window=window, at=at, varied=varied, paired=paired, absolute=absolute)
    out.parent.mkdir(parents=True, exist_ok=True)
    floor.save(out)
    sd = floor.noise["window"].sd * (1 if floor.absolute else 100)
    return FloorSummary(
        path=out,
        metric=floor.metric,
        window=floor.window,
        absolute=floor.absolute,
        paired=floor.paired,
        varied=floor.varied,
        runs=len(floor.runs),
        df=floor.df,
        sd=sd,
        smallest_effect=Design(sd, floor.df, floor.paired).smallest_effect(1),
        power_pct=100 * POWER,
        warnings=list(floor.warnings),
    )


def _check_destination(path: Path) -> None:
    """`--out *.csv`, or any other slip, must not cost the user a log."""
    if path.is_dir() or (path.exists() and path.stat().st_size):
        try:
            Floor.load(path)
        except InputError:
            raise InputError(f"{path} exists and is not a floor. Choose another file for --out.") from None
