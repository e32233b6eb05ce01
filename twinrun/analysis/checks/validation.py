"""The validation loss as a guard: it must not be worse while the training loss passes."""

from collections.abc import Iterator, Sequence

from twinrun.analysis.checks.caveats import Caveat
from twinrun.analysis.checks.replicates import same_metric
from twinrun.analysis.curves.run import Run
from twinrun.analysis.curves.scale import Margin
from twinrun.analysis.curves.scaled import curves_of
from twinrun.analysis.curves.window import Window
from twinrun.analysis.stats.estimate import ALPHA, estimate
from twinrun.errors import InputError
from twinrun.wording import amount

# Strict, since it is a second chance to fail a sound change.
_LEVEL = 0.002


def worse_validation(
    arms: Sequence[Sequence[Run]], window: Window, margin: Margin, *, paired: bool, unknown_noise: float
) -> Iterator[Caveat]:
    """Find the validation losses that all runs log, and that are shown to be above the margin.

    `unknown_noise` is the rise that counts where the runs do not measure the noise.
    """
    runs, split, limit = [*arms[0], *arms[1]], len(arms[0]), margin.limits[1]
    for first in runs[0].validation if runs[0].kind == "training_loss" else ():
        logged = [
            [curve for curve in run.validation if same_metric(curve.metric, first.metric)] for run in runs
        ]
        if not all(logged):
            continue
        try:
            curves = curves_of([own[0] for own in logged], window, absolute=margin.absolute)
        except InputError:  # It was not evaluated in the window.
            continue
        if curves.alignment_error is not None:
            continue
        for span in (
            (curves.window, curves.last_tenth)
            if curves.window.end >= curves.positions[-1]
            else (curves.window,)
        ):
            means = span.mean(curves.values)
            change = estimate(means[:split], means[split:], paired=paired)
            is_gross = change.delta > max(limit, unknown_noise) and (
                not change.tested or change.p_value < ALPHA
            )
            if is_gross or change.p_above(limit + curves.resolution) < _LEVEL:
                size = amount(margin.shown(change.delta), margin.unit)
                yield Caveat(
                    "validation_worse",
                    f"the candidate's {first.metric} is {size} from the baseline's",
                    f"For its verdict, give --metric {first.metric!r}.",
                )
                break
