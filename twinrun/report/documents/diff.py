"""The report of a diff: one page that needs no other file, and its picture of the stages and layers."""

import base64
import dataclasses
import functools
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle

from twinrun.formats.diff import Diff, LayerSummary
from twinrun.formats.stored_files import write_json, write_whole
from twinrun.report import FIGURE, PAGE
from twinrun.report.documents.templating import template
from twinrun.report.drawing import figures
from twinrun.report.drawing.charts import INK, NOISE, TONES, Legend, label_of
from twinrun.report.terminal import diff
from twinrun.wording import printable

RESULT = "diff.json"

_FIRST, _LATER, _WITHIN, _EQUAL = "first to differ", "differs", "within tolerance", "bitwise equal"
_COLORS = {_FIRST: TONES["bad"], _LATER: "#f0b4ad", _WITHIN: "#bfe3cf", _EQUAL: NOISE}
_MOST_LABELS = 14


def write_diff_report(result: Diff, folder: Path) -> None:
    picture = stages_picture(result)
    page = template("diff.html").render(
        diff=result, diff_words=diff, stages_picture=base64.b64encode(picture).decode()
    )
    write_json(folder / RESULT, result.to_json())
    write_whole(folder / FIGURE, picture)
    write_whole(folder / PAGE, page.encode())


def stages_picture(result: Diff) -> bytes:
    return figures.png(functools.partial(_draw_stages_by_layers, result=result))


def _draw_stages_by_layers(axes: Axes, result: Diff) -> Legend:
    stages = [summary.stage for summary in result.stages]
    layers = sorted({cell.layer for cell in result.layers}, key=_layer_order)
    label_every = 1 + len(layers) // _MOST_LABELS
    for cell in result.layers:
        x, y, outcome = layers.index(cell.layer), stages.index(cell.stage), _outcome(cell, result)
        axes.add_patch(Rectangle((x - 0.48, y - 0.45), 0.96, 0.9, color=_COLORS[outcome], linewidth=0))
        if cell.differing and label_every == 1:
            color = "white" if outcome == _FIRST else INK
            axes.text(x, y, f"{cell.differing} of {cell.tensors}", ha="center", va="center", color=color)
    labels = [
        printable(layer.replace("decoder.layers.", "layer ").replace(".layers.", " ")) for layer in layers
    ]
    axes.set_xticks(range(len(layers))[::label_every], labels[::label_every])
    axes.set_yticks(range(len(stages)), stages)
    axes.set(xlim=(-0.5, max(len(layers), 1) - 0.5), ylim=(max(len(stages), 1) - 0.5, -0.5), frame_on=False)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.grid(False)
    short_names = dataclasses.replace(
        result, baseline=label_of(result.baseline), candidate=label_of(result.candidate)
    )
    axes.set_title(diff.headline(short_names), loc="left", fontweight="bold", pad=12, wrap=True)
    return [Patch(color=color, label=outcome) for outcome, color in _COLORS.items()]


def _outcome(cell: LayerSummary, result: Diff) -> str:
    if cell.differing:
        return _FIRST if cell.stage == result.stage else _LATER
    return _EQUAL if cell.bitwise_equal == cell.tensors else _WITHIN


def _layer_order(layer: str) -> tuple[bool, str, int]:
    block, _, number = layer.partition(".layers.")
    return layer != "embedding", block, int(number or 0)
