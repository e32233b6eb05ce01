"""NeMo's standard output: the lines of its progress printer, or else its progress bar."""

import re
from collections.abc import Iterable

import numpy as np

from twinrun.analysis.readers import names
from twinrun.analysis.readers.log import Log, Series, SeriesBuilder
from twinrun.analysis.readers.log_format import LogFormat, StdoutFormat
from twinrun.formats.megatron_output import strip_colours

NAME = "NeMo output"
_MARK = re.compile(r"Training epoch \d+, iteration -?\d+/(?:(\d{1,15})|-\d+) \||, global_step=\d")
_WHOLE_LINE = re.compile(r"global_step=[^\]]{1,2000}\]")

_VALUE = r"(-?(?:\d++(?:\.\d*+)?(?:e[-+]\d++)?|nan|inf))"
_PRINTED = re.compile(rf"\| ([^|:]{{1,120}}): {_VALUE}(?= \||\s*+$)")
_IN_BAR = re.compile(rf", ([^,=]{{1,120}})={_VALUE}(?=[,\]])")


def read(blocks: Iterable[str], metric: str | None) -> Log:
    recorder, seen = SeriesBuilder(), dict[str, None]()
    settings: dict[str, str] = {}
    latest_validation = None
    from_bar = rounded_steps = False
    planned = None
    for block in blocks:
        for line in strip_colours(block).split("\n"):
            if "global_step" not in line or not (mark := _MARK.search(line)):
                continue
            from_bar = mark[0].startswith(",")
            fields = dict((_IN_BAR if from_bar else _PRINTED).findall(line))
            # `iteration` starts again with each epoch; this does not.
            step = fields.pop("global_step", None)
            if step is None or "e" in step:
                rounded_steps = rounded_steps or step is not None
                continue
            # The total is `max_steps` where that is set, else one epoch: the run is at least that long.
            planned = float(mark[1]) if mark[1] else planned
            seen |= dict.fromkeys(fields)
            settings.setdefault("global_batch_size", fields.get("global_batch_size", ""))
            if from_bar:
                fields.pop("consumed_samples", None)  # Rounded, like every number in the bar.
            # Each line repeats the last validation loss until there is a new one.
            if fields.get("val_loss") == latest_validation:
                fields.pop("val_loss", None)
            latest_validation = fields.get("val_loss", latest_validation)
            for name, value in fields.items():
                if names.is_wanted(name, metric):
                    recorder.add(name, float(step), float(value))

    series = recorder.series()
    every_step = from_bar or any(map(_has_neighbours, series.values()))
    if not every_step:
        series.pop("consumed_samples", None)  # The printer averages this too, over its interval.
    warnings = [
        f"NeMo prints {3 if from_bar else 4} significant digits, too coarse for a difference below "
        f"{0.5 if from_bar else 0.05} %. Its TensorBoard files have the full values."
    ]
    if rounded_steps:
        warnings.append("The progress bar rounds steps from 10,000 on, so those lines were left out.")
    return Log(
        format=NAME,
        series=series,
        metrics=list(seen),
        digits=3 if from_bar else 4,
        planned_steps=planned,
        sampling="single_step" if every_step else "interval_mean",
        settings={name: value for name, value in settings.items() if value},
        warnings=warnings,
    )


def _has_neighbours(series: Series) -> bool:
    return bool((np.diff(series.steps) == 1).any())


FORMAT = LogFormat(
    "NeMo's standard output",
    output=StdoutFormat(
        mark=_MARK, hints=("Training epoch", "global_step="), whole_line=_WHOLE_LINE, parse=read
    ),
)
