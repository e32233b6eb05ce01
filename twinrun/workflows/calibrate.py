"""Measure the false alarms and the power of the verdict on the user's own reruns."""

from collections.abc import Sequence

from twinrun.analysis.comparing.calibration import calibrate
from twinrun.analysis.curves.scale import DEFAULT_MARGIN_PCT
from twinrun.analysis.readers.arms import read_arm
from twinrun.analysis.stats.floor import Floor
from twinrun.formats.noise import Calibration


def calibrate_on_logs(
    logs: Sequence[str],
    *,
    metric: str | None = None,
    pattern: str | None = None,
    stitch: bool = False,
    window: str | None = None,
    margin_pct: float = DEFAULT_MARGIN_PCT,
    effect_pct: float | None = None,
    floor: str | None = None,
) -> Calibration:
    """`floor` is the file of a floor from other runs, to try on these."""
    loaded = None if floor is None else Floor.load(floor)
    runs = read_arm(logs, metric, pattern=pattern, stitch=stitch)
    return calibrate(runs, window=window, margin_pct=margin_pct, effect_pct=effect_pct, floor=loaded)
