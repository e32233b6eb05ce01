"""A diff on the terminal and as a page."""

import io

from rich.console import Console

from twinrun.formats.diff import Diff, Finding, LayerSummary, StageSummary
from twinrun.report.terminal.diff import print_diff
from twinrun.workflows.report_folder import store_diff_report

SIZES = {"largest_within_tolerance": 0, "nearest_to_tolerance": 0, "largest_tolerance": 0}
RESULT = Diff(
    candidate="<script>",
    stage="update",
    findings=[
        Finding(stage="update", parameter="fc1.weight", relative_difference=0.5, tolerance=1e-5, step=1)
    ],
    stages=[StageSummary(stage="update", tensors=2, bitwise_equal=1, differing=1, **SIZES)],
    layers=[LayerSummary("update", "decoder.layers.0", 2, 1, 1)],
    reproduce="twinrun diff arm=tp2 +env.API_TOKEN=hunter2hunter2",
    not_checked=[],
)


def test_the_finding_comes_first_and_then_its_command():
    print_diff(Console(file=(file := io.StringIO()), width=200), RESULT)
    places = [file.getvalue().index(words) for words in ("fc1.weight", "twinrun diff arm=tp2", "outcome")]
    assert places == sorted(places)


def test_a_report_holds_neither_markup_nor_secrets_from_the_user(tmp_path):
    page = store_diff_report(RESULT, tmp_path).read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page
    assert "arm=tp2" in page and "hunter2" not in page + (tmp_path / "diff.json").read_text()
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")
