import dataclasses
import html
import io
import math
import re
from pathlib import Path

import pytest
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from report_reading import as_html, charts, labels, read_reports, visible
from sample_results import comparison, stored
from synthetic_runs import STEPS, arm, changed, edited, pct, run, shortened

from twinrun import compare
from twinrun.analysis.comparing.contrast import contrast
from twinrun.analysis.comparing.family import holm
from twinrun.formats.audit import Audit, RuleFinding
from twinrun.formats.results import Result
from twinrun.formats.stored_files import as_json, write_json
from twinrun.report import write_report
from twinrun.report.documents import gfm
from twinrun.report.drawing import figures
from twinrun.report.drawing.charts import delta, run_curves, window_means
from twinrun.report.words import content
from twinrun.wording import printable

FROZEN = Path(__file__).parents[1] / "frozen" / "v1"
HOSTILE = '_</title><script>x</script> $a^{$ | `b` **c** [d](e) @f &lt; "\x1b\n日本'


def reports_of(result, folder):
    write_report(result, folder)
    return read_reports(folder)


def test_every_number_comes_from_the_result(tmp_path):
    result = stored([comparison("worse")])
    before, _, _ = reports_of(result, tmp_path)
    figure = (tmp_path / "report.png").read_bytes()
    edited_json = as_json(result)
    [c] = edited_json["comparisons"]
    c.update(
        delta=7.0001, ci=[6.0002, 8.0003], ci90=[6.5004, 7.5005], noise_band=[-1.0006, 1.0007], margin=2.75
    )
    c.update(noise_multiple=91.5, first_detectable=3.21e9)
    c["window"].update(start=9.87e9, points=4321)
    c["last_tenth"].update(delta=5.0008, ci=[4.0009, 6.0011])
    c["lag"].update(value=654e6, ci=[543e6, 765e6])
    c["guards"][0].update(delta=3.0012, ci=[2.0013, 4.0014])
    c["step_time"].update(baseline_seconds=1.2345, candidate_seconds=2.3456, delta=9.0015)
    c["candidate"][0]["window_mean"] = 55.125
    c["curves"]["delta"]["mean"] = [60.0] * len(c["curves"]["delta"]["x"])
    c["curves"]["baseline"][0]["max"][-5] = 900.0
    expected = """7.0001 6.0002 8.0003 6.5004 7.5005 1.0006 1.0007 ±2.75 91.5x 3.21B 9.87B 4,321 5.0008 4.0009
        6.0011 654M 543M 765M 3.0012 2.0013 4.0014 1,234.5 2,345.6 9.0015"""

    write_json(tmp_path / "result.json", edited_json)
    page, *texts = reports_of(Result.load(tmp_path / "result.json"), tmp_path)
    for text in texts:
        assert [number for number in expected.split() if number not in text] == []
        assert "+0.17" not in text
    assert "55.125" in texts[0]
    # The axes follow the data, so each chart has other labels.
    assert all(labels(old) != labels(new) for old, new in zip(charts(before), charts(page), strict=True))
    assert (tmp_path / "report.png").read_bytes() != figure


def test_users_words_stay_text(tmp_path):
    def hostile(prefix):
        runs = arm(prefix, steps=STEPS[:20], metric=f"{HOSTILE} loss", settings={HOSTILE: prefix + HOSTILE})
        return changed(runs, warnings=(HOSTILE,))

    result = stored([compare(hostile("a"), hostile("b"), name=name) for name in (HOSTILE, "$x^{$")])
    audit = Audit("a", "b", [RuleFinding(HOSTILE, HOSTILE, HOSTILE, HOSTILE, [])], 1, [], [], [])
    audited = [
        dataclasses.replace(c, audit=audit, curves=c.curves if c.name == HOSTILE else None)
        for c in result.comparisons
    ]
    result = dataclasses.replace(result, comparisons=audited, command=["twinrun", f"```\n{HOSTILE}"])
    page, *texts = reports_of(result, tmp_path)
    rendered = as_html((tmp_path / "report.md").read_text(encoding="utf-8"))
    assert all(text.count(printable(HOSTILE)) >= 12 for text in texts)
    for markup in (page, rendered):
        assert "<script" not in markup and "\x1b" not in markup
    assert not re.search("<a |<strong>c<|<code>b<", rendered)
    assert "$x^{$" in labels(charts(page)[0])


@pytest.mark.parametrize(
    "words", ["# a", "- a", "12. a", "> a", "_a_", "~~a~~", "a\\", "<b>", "&amp;", "![a](b)"]
)
def test_markdown_has_no_markup_of_the_users(words):
    rendered = as_html(gfm.text(words))
    assert (re.findall(r"<\w+", rendered), visible(rendered)) == (["<p"], words)


def test_markdown_mentions_nobody_and_leaves_plain_words_alone():
    assert not re.search(r"@\w|#\d|:\w+:|://", html.unescape(gfm.text("@team #12 :smile: https://host")))
    assert gfm.text("grad_norm: -0.5 to +1.5 % (50%:100%)") == "grad_norm: -0.5 to +1.5 % (50%:100%)"


def test_several_comparisons_share_one_forest_and_one_table(tmp_path):
    family = [comparison(verdict, name=f"{verdict}_one") for verdict in ("worse", "equivalent", "diverged")]
    *family, gap = holm([*family, contrast(*family[:2], name="gap")])
    result = stored([dataclasses.replace(member, runs=()) for member in family], [gap])
    page, *texts = reports_of(result, tmp_path)
    for forest in charts(page):
        said = " ".join(labels(forest))
        assert all(
            words in said for words in ("worse_one worse: +0.17", "diverged_one diverged", "gap higher")
        )
    for text in texts:
        assert "4 comparisons: 1 worse, 1 equivalent, 1 diverged, 1 higher." in text
        assert "worse +0.1724 % +0.1268 to +0.2181 % 3.8x 204.3M tokens behind" in text
        assert "Run 'new1' went non-finite at step 701." in text


ODD = {
    "identical": lambda: compare([run("a")], [run("b")]),
    "one point": lambda: compare([shortened(run("a"), 1)], [shortened(run("b", 0.1), 1)]),
    "no finite point": lambda: compare(
        [edited(run("a"), slice(None), math.nan)], [edited(run("b"), slice(None), math.inf)]
    ),
    "blown up": lambda: compare(arm("a"), [edited(run("b"), slice(800, None), 1e38)]),
    "below zero": lambda: compare(
        [edited(replicate, 3, -5) for replicate in arm("a", metric="reward")],
        arm("b", pct(3), metric="reward"),
        margin_abs=0.01,
        paired=True,
    ),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", ODD)
def test_odd_results_get_a_whole_report(case, tmp_path):
    made = ODD[case]()
    page, *texts = reports_of(stored([made]), tmp_path)
    for text in texts:
        assert made.reason in text
        assert not re.search(r"\b(None|nan)\b", text)
    assert charts(page)


@pytest.mark.parametrize("swing", [0, 30])
def test_a_swing_in_warm_up_is_marked_and_does_not_flatten_the_delta(swing):
    candidate = [
        edited(replicate, slice(20), replicate.values[:20] * (1 + swing / 100))
        for replicate in arm("b", pct(0.2))
    ]
    [c], limits = stored([compare(arm("a"), candidate)]).comparisons, []

    def chart(axes):
        legend = delta(axes, c)
        limits.extend(axes.get_ylim())
        return legend

    assert (b"off the scale" in figures.svg(chart)) == bool(swing)
    assert -0.3 < limits[0] < -0.1 and 0.2 < limits[1] < 1


@pytest.mark.parametrize(("compared", "words"), [(9, "No findings"), (0, "could not be made")])
def test_an_audit_that_failed_does_not_read_as_a_clean_one(compared, words):
    [c] = Result.load(FROZEN / "result.json").comparisons
    audit = Audit("a", "b", [], compared, [], [], [])
    assert words in content.audit_summary(dataclasses.replace(c, audit=audit))


@pytest.mark.parametrize("name", ["result.json", "comparison.json"])
def test_results_of_the_first_format_are_drawn(name, tmp_path):
    result = Result.load(FROZEN / name)
    for text in reports_of(result, tmp_path)[1:]:
        assert f"{result.comparisons[0].delta:+.4f} %" in text


@pytest.mark.parametrize("spike", [[], [7777]])
def test_a_spike_of_one_step_is_drawn_at_its_full_height(spike):
    candidate = edited(run("b", steps=range(1, 10_001)), spike, 6.0)
    [c], axes = (
        stored([compare(arm("a", steps=range(1, 10_001)), [candidate])]).comparisons,
        Figure().subplots(),
    )
    run_curves(axes, c, window_only=True)
    lines = [collection for collection in axes.collections if isinstance(collection, LineCollection)]
    assert [segment[1, 1] for collection in lines for segment in collection.get_segments()] == [6.0] * len(
        spike
    )


def test_a_chart_is_what_savefig_would_write():
    [c], expected = stored([comparison("worse")]).comparisons, io.BytesIO()
    with figures._styled():
        figure = Figure((figures.NARROW, figures.HEIGHT), layout="constrained")
        figures._draw(figure, lambda axes: delta(axes, c), figures.NARROW)
        figure.savefig(expected, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"]))
    assert figures.svg(lambda axes: delta(axes, c)) == expected.getvalue()


@pytest.mark.parametrize("chart", [run_curves, delta, window_means])
@pytest.mark.parametrize("scale", [1e-4, 3e5])
def test_fixed_margins_leave_room_for_long_labels_and_the_legend(chart, scale):
    def scaled(prefix):
        runs = arm(prefix, metric="a metric with a very long name", tokens=STEPS * 16.8e6)
        return [dataclasses.replace(replicate, values=replicate.values * scale) for replicate in runs]

    made = compare(scaled("a"), scaled("b"), margin_abs=scale / 1000)
    [c] = stored([dataclasses.replace(made, arm_names=("a" * 40, "b" * 40))]).comparisons
    with figures._styled():
        figure = figures._with_fixed_margins(lambda axes: chart(axes, c))
        figure.draw_without_rendering()
        # As the layout engine measures: an axis label longer than its axis is cut off there too.
        drawn = figure.axes[0].get_tightbbox(for_layout_only=True)
        legend = figure.legends[0].get_window_extent()
    assert figure.bbox.contains(*drawn.min) and figure.bbox.contains(*drawn.max)
    assert legend.y1 <= drawn.y0
