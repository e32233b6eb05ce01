import dataclasses
import shutil
from pathlib import Path

import pytest
from sample_results import VERDICTS, comparison, stored

from twinrun.analysis.comparing.family import holm
from twinrun.formats.check import Check
from twinrun.formats.results import SettingDifference
from twinrun.formats.stored_files import read_as
from twinrun.report import write_report
from twinrun.report.documents.check import write_check_report

pytestmark = pytest.mark.slow

WIDTHS = (1200, 360)
BROKEN_WORDS = """() => {
    const broken = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        for (const word of texts.currentNode.data.matchAll(/(?<!\\S)[a-z]{2,14}(?!\\S)/g)) {
            const range = new Range();
            range.setStart(texts.currentNode, word.index);
            range.setEnd(texts.currentNode, word.index + word[0].length);
            if (new Set([...range.getClientRects()].map(box => box.top)).size > 1) broken.push(word[0]);
        }
    }
    return broken;
}"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


def faults(browser, path, width):
    """All that is wrong with a page at this width, and its words."""
    page, found = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("console", lambda message: found.append(f"console: {message.text}"))
    page.on("pageerror", lambda error: found.append(f"error: {error}"))
    page.on(
        "request", lambda request: request.url == path.as_uri() or found.append(f"request: {request.url}")
    )
    page.goto(path.as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    if page.evaluate("[...document.images].some(image => !image.naturalWidth || !image.alt)"):
        found.append("image: broken, or without a description")
    if page.evaluate("document.documentElement.scrollWidth") > width:
        found.append("overflow: the page scrolls sideways")
    found += [f"broken: {word}" for word in page.evaluate(BROKEN_WORDS)]
    words = page.inner_text("body")
    page.close()
    return found, words


def test_a_checks_page_opens_cleanly_with_its_findings_and_its_loss(browser, tmp_path):
    audited = read_as(Check, Path(__file__).parents[1] / "frozen/trial-v1.json")
    wordy = [
        dataclasses.replace(row, outcome="inconclusive", reason="A reason. " * 30) for row in audited.checks
    ]
    for made, said in (
        (dataclasses.replace(audited, checks=wordy), "linear_qkv"),
        (dataclasses.replace(audited, loss=stored([comparison("worse")])), "worse"),
    ):
        write_check_report(made, tmp_path)
        for width in WIDTHS:
            found, words = faults(browser, tmp_path / "report.html", width)
            assert (found, said in words) == ([], True)


@pytest.mark.parametrize("verdict", VERDICTS)
def test_each_verdict_opens_cleanly_and_is_said_in_words(verdict, browser, tmp_path):
    made = comparison(verdict)
    write_report(stored([made]), tmp_path)
    for width in WIDTHS:
        found, words = faults(browser, tmp_path / "report.html", width)
        assert found == []
        assert verdict in words[:60] and made.reason in words
        assert "\\" not in words and "&nbsp;" not in words


def test_a_percent_sign_stays_with_its_number(browser, tmp_path):
    made = comparison("worse")
    write_report(stored([made]), tmp_path)
    headline = faults(browser, tmp_path / "report.html", WIDTHS[0])[1].splitlines()
    assert f"The candidate is worse than the baseline: {made.delta_pct:+.4f}\xa0% in loss." in headline


def test_long_and_hostile_names_keep_the_layout(browser, tmp_path):
    name = "<img src=x onerror=alert(1)>" + "long_name" * 30
    family = holm([comparison(verdict, name=name + verdict) for verdict in VERDICTS])
    result = stored([dataclasses.replace(member, runs=()).with_warnings(name) for member in family])
    result.comparisons[0].settings.append(SettingDifference(name, name, name))
    write_report(result, tmp_path)
    for width in WIDTHS:
        found, words = faults(browser, tmp_path / "report.html", width)
        assert (found, name in words) == ([], True)


def test_a_faulty_page_is_caught(browser, tmp_path):
    page = tmp_path / "faulty.html"
    page.write_text(
        '<img src="missing.png"><div style="width: 2000px">wide</div><script>oops()</script>'
        '<div style="width: 1em; overflow-wrap: anywhere">audit</div>'
    )
    kinds = {fault.partition(":")[0] for fault in faults(browser, page, WIDTHS[0])[0]}
    assert kinds == {"console", "error", "request", "image", "overflow", "broken"}
