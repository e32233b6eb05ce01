import io

import pytest
from rich.console import Console
from sample_results import stored
from synthetic_runs import STEPS, arm, pct, run

from twinrun import compare
from twinrun.report.terminal import print_result
from twinrun.report.terminal.plots import delta_plot


def rising(sign):
    return stored([compare(arm("a"), [run("b", pct(sign) * STEPS / 1000)])])


@pytest.mark.parametrize(("sign", "row", "label"), [(1, 0, "+0.995 %"), (-1, 5, "-0.996 %")])
def test_the_curve_ends_where_the_delta_does(sign, row, label):
    lines = delta_plot(rising(sign).comparisons[0], Console(width=80)).picture.plain.splitlines()
    assert lines[row].strip().startswith(label[:5])
    assert len(lines[row]) == 74 > len(lines[2])
    assert lines[6].strip() == "└" + "─" * 29 + "━" * 31


@pytest.mark.parametrize(
    ("encoding", "width", "drawn"), [("utf-8", 40, True), ("utf-8", 25, False), ("latin-1", 80, False)]
)
def test_it_is_drawn_where_it_fits(encoding, width, drawn):
    file = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    print_result(rising(1), Console(file=file, width=width))
    file.seek(0)
    assert ("└" in file.read()) == drawn
