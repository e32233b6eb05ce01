"""Show a result's JSON in plain words. It imports no statistics, so a stored result shows at once."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from twinrun.analysis.wording import amount, between, count, place, plural

Json = Mapping[str, Any]

_STYLES = {"identical": "green", "equivalent": "green", "better": "green", "worse": "red", "diverged": "red"}
_VARIED = {
    "rounding": "replicates differ by rounding only",
    "seed": "replicates differ by seed",
    "unknown": "what varied between replicates is not recorded",
}
_MOST_SETTINGS = 12
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def text(content: object, style: str = "") -> Text:
    """Names come from users' files: neither markup nor escape codes in them may act on the terminal."""
    return Text(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(content)), style=style)


def print_line(console: Console, content: str, style: str = "") -> None:
    console.print(text(content, style), soft_wrap=True)


def print_warnings(console: Console, warnings: Iterable[str]) -> None:
    for warning in warnings:
        print_line(console, f"warning: {warning}", "yellow")


def print_table(console: Console, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    console.print(table)


def print_result(result: Json, console: Console | None = None) -> None:
    """One comparison in full, or several as a table."""
    console = console or Console()
    comparisons = [*result["comparisons"], *result.get("contrasts", [])]
    if len(comparisons) == 1:
        print_comparison(comparisons[0], console)
    else:
        _print_family(comparisons, console)


def print_comparison(comparison: Json, console: Console) -> None:
    console.print(text(f"{comparison['name']}: ", "bold") + _verdict(comparison), soft_wrap=True)
    print_line(console, comparison["reason"])
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="dim", no_wrap=True)
    facts.add_column(overflow="fold")
    for label, fact in _facts(comparison):
        facts.add_row(text(label), text(fact))
    console.print(Padding(facts, (1, 0, 1, 2), expand=False))
    for note in [*comparison["notes"], *_corrections(comparison)]:
        print_line(console, note)
    print_warnings(console, comparison["warnings"])


def _print_family(comparisons: Sequence[Json], console: Console) -> None:
    print_table(
        console,
        ["comparison", "verdict", "delta", "95 % interval", "x noise"],
        (
            [
                c["name"],
                _verdict(c),
                "" if c["delta"] is None else amount(c["delta"], c["unit"]),
                between(c["ci"], c["unit"]) if c["ci"] else "",
                "" if c["noise_multiple"] is None else f"{c['noise_multiple']:.1f}",
            ]
            for c in comparisons
        ),
    )
    console.print()
    for c in comparisons:
        if c["verdict"] in ("inconclusive", "diverged"):
            more = f" To settle it: {_runs_needed(c)}." if c["runs_needed"] else ""
            print_line(console, f"{c['name']}: {c['reason']}{more}")
    notes = [
        [
            f"{c['metric']} over {c['window']['text']}, margin {_margin(c)}; {_VARIED[c['varied']]}.",
            *c["notes"],
            *_corrections(c),
        ]
        for c in comparisons
    ]
    for note in _grouped(comparisons, notes):
        print_line(console, note)
    print_warnings(console, _grouped(comparisons, [c["warnings"] for c in comparisons]))


def _grouped(comparisons: Sequence[Json], remarks: Sequence[Sequence[str]]) -> Iterator[str]:
    """Each remark once, with the comparisons that it is about unless it is about all."""
    for remark in dict.fromkeys(remark for own in remarks for remark in own):
        names = [c["name"] for c, own in zip(comparisons, remarks, strict=True) if remark in own]
        yield remark if len(names) == len(comparisons) else f"{', '.join(names)}: {remark}"


def _verdict(comparison: Json) -> Text:
    word = text(comparison["verdict"], f"bold {_STYLES.get(comparison['verdict'], 'yellow')}")
    failed = [guard["name"] for guard in comparison["guards"] if guard["fails"]]
    return word + text(f", but {' and '.join(failed)} moved", "bold red") if failed else word


def _facts(c: Json) -> Iterator[tuple[str, str]]:
    unit, axis, window = c["unit"], c["axis"], c["window"]
    if c["delta"] is not None:
        yield "delta", f"{_with_interval(c, unit)} in {c['metric']}"
    if c["noise_band"]:
        yield "noise band", f"{between(c['noise_band'], unit)}; the delta is {c['noise_multiple']:.1f}x that"
        yield "margin", f"{_margin(c)}; the 90 % interval is {between(c['ci90'], unit)}"
    if axis:
        stretch = f"{count(window['start'], axis)} to {count(window['end'], axis)} {axis}"
        yield "window", f"{stretch} ({plural(window['points'], 'point')})"
        yield "last 10 %", _with_interval(c["last_tenth"], unit)
    ours, theirs = (sum(run["counted"] for run in c[arm]) for arm in ("baseline", "candidate"))
    yield (
        "runs",
        f"{ours} baseline, {theirs} candidate{', paired' if c['paired'] else ''}; {_VARIED[c['varied']]}",
    )
    if c["floor"] and axis:
        state = "used" if c["floor"]["used"] else "not used"
        yield "floor", f"{state} ({c['floor']['runs']} runs, {c['floor']['df']:.3g} degrees of freedom)"
    if c["runs_needed"]:
        yield "to settle it", _runs_needed(c)
    if c["lag"] and c["verdict"] in ("better", "worse"):
        yield "lag", _lag(c["lag"], axis)
    if c["first_detectable"] is not None:
        yield "detectable by", place(c["first_detectable"], axis)
    for guard in c["guards"]:
        yield guard["name"], f"{_with_interval(guard, '%')}: {guard['status']}"
    if time := c["step_time"]:
        seconds = f"{time['baseline_seconds'] * 1e3:,.1f} to {time['candidate_seconds'] * 1e3:,.1f} ms"
        verdict = time["verdict"] or f"no verdict, as {time['reason']}"
        yield "step time", f"{seconds}, {_with_interval(time, '%')}: {verdict}"
    for index, setting in enumerate(c["settings"][:_MOST_SETTINGS]):
        yield (
            "" if index else "settings",
            f"{setting['name']}: {setting['baseline']} -> {setting['candidate']}",
        )
    if len(c["settings"]) > _MOST_SETTINGS:
        yield "", f"and {len(c['settings']) - _MOST_SETTINGS} more, in the JSON"


def _with_interval(estimate: Json, unit: str) -> str:
    delta = amount(estimate["delta"], unit)
    return f"{delta} (95 % interval {between(estimate['ci'], unit)})" if estimate["ci"] else delta


def _margin(comparison: Json) -> str:
    return f"±{comparison['margin']:g}{' %' if comparison['unit'] == '%' else ''}"


def _runs_needed(comparison: Json) -> str:
    return f"about {comparison['runs_needed']:,} runs an arm, if the delta and the noise are as measured"


def _lag(lag: Json, axis: str) -> str:
    if lag["value"] is None:
        return f"none, as {lag['reason']}"
    ends = lag["ci"] if lag["value"] > 0 else lag["ci"][::-1]
    low, high = ("unbounded" if end is None else count(abs(end), axis) for end in ends)
    side = "behind" if lag["value"] > 0 else "ahead"
    return f"the candidate is {count(abs(lag['value']), axis)} {axis} {side} (95 % interval {low} to {high})"


def _corrections(comparison: Json) -> Iterator[str]:
    if comparison["family_size"] > 1:
        yield f"Verdicts are corrected for {comparison['family_size']} comparisons (Holm); intervals are not."
    if comparison["runs_needed"] and not comparison["max_runs"]:
        yield "Add runs once, to a number fixed now. Testing after each new run needs a declared maximum."
    if comparison["max_runs"] and comparison["tests"]:
        yield (
            f"Runs may be added up to {comparison['max_runs']} an arm, so each look tests at "
            f"{100 * comparison['tests']['level']:.3g} %; intervals are not adjusted."
        )
