"""What a result's JSON says, in words. The terminal and both reports share these, so they cannot disagree."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from twinrun.analysis.curves.window import END
from twinrun.wording import amount, between, count, place, plural

Json = Mapping[str, Any]
ARMS = ("baseline", "candidate")

_VARIED = {
    "rounding": "replicates differ by rounding only",
    "seed": "replicates differ by seed",
    "unknown": "what varied between replicates is not recorded",
}


def objection(c: Json) -> str:
    """What follows the verdict's word where a guard speaks against it."""
    failed = [guard["name"] for guard in c["guards"] if guard["fails"]]
    signs = [f"{' and '.join(failed)} moved"] if failed else []
    if lacking := c.get("guards_in_some_runs"):
        signs.append(f"some runs lack {' and '.join(lacking)}")
    joint = "but" if c["verdict"] in ("identical", "equivalent", "better") else "and"
    return f", {joint} {' and '.join(signs)}" if signs else ""


def short_objection(c: Json) -> str:
    """For a table's cell. A warning names the guard."""
    if any(guard["fails"] for guard in c["guards"]):
        return "guard moved"
    return "guard missing" if c.get("guards_in_some_runs") else ""


def facts(c: Json) -> Iterator[tuple[str, str]]:
    """Each measurement under its label."""
    unit, axis, window = c["unit"], c["axis"], c["window"]
    if c["delta"] is not None:
        yield "delta", f"{with_interval(c, unit)} in {c['metric']}"
    if c["noise_band"]:
        yield "noise band", f"{between(c['noise_band'], unit)}; the delta is {c['noise_multiple']:.1f}x that"
        yield "margin", f"{margin(c)}; the 90 % interval is {between(c['ci90'], unit)}"
    if scale := c.get("public_noise"):
        usual, quietest, noisiest = (scale[f"{part}_pct"] for part in ("median", "quietest", "noisiest"))
        extremes = f"±{quietest:.2g} % in the quietest, ±{noisiest:.2g} % in the noisiest"
        yield "public noise", f"two seeds are within ±{usual:.2g} % in the median set, {extremes}"
    if len(c["baseline"]) == len(c["candidate"]) == 1:
        yield from _one_against_one(c)
    if axis and at_end(c):
        ends = " to ".join(dict.fromkeys(count(window[end], axis) for end in ("start", "end")))
        yield "window", f"each run's last value, at {ends} {axis}"
    elif axis:
        stretch = f"{count(window['start'], axis)} to {count(window['end'], axis)} {axis}"
        yield "window", f"{stretch} ({plural(window['points'], 'point')})"
        yield "last 10 %", with_interval(c["last_tenth"], unit)
    if final(c, "baseline") and final(c, "candidate"):
        yield "final value", ", ".join(f"{final(c, arm)} {given_name(c, arm) or arm}" for arm in ARMS)
    ours, theirs = (sum(run["counted"] for run in c[arm]) for arm in ARMS)
    yield (
        "runs",
        f"{ours} baseline, {theirs} candidate{', paired' if c['paired'] else ''}; {_VARIED[c['varied']]}",
    )
    if c["floor"] and axis:
        state = "used" if c["floor"]["used"] else "not used"
        source = "public reruns" if c["floor"].get("public") else f"{c['floor']['runs']} runs"
        yield "floor", f"{state} ({source}, {c['floor']['df']:.3g} degrees of freedom)"
    if c["runs_needed"]:
        yield "to settle it", _runs_needed(c)
    if has_lag(c):
        yield "lag", _lag(c["lag"], axis)
    if c["first_detectable"] is not None:
        yield "detectable by", place(c["first_detectable"], axis)
    for guard in c["guards"]:
        yield guard["name"], f"{with_interval(guard, '%')}: {guard['status']}"
    if c.get("guards_not_found"):
        yield "guards", _not_found(c)
    if time := c["step_time"]:
        seconds = f"{time['baseline_seconds'] * 1e3:,.1f} to {time['candidate_seconds'] * 1e3:,.1f} ms"
        verdict = time["verdict"] or f"no verdict, as {time['reason']}"
        yield "step time", f"{seconds}, {with_interval(time, '%')}: {verdict}"


def _one_against_one(c: Json) -> Iterator[tuple[str, str]]:
    if parting := c.get("first_difference"):
        size = "" if parting["delta"] is None else f", by {amount(parting['delta'], c['unit'])}"
        yield "first differs", f"at {place(parting['step'], 'steps')}{size}"
        if parting["suggests"]:
            yield "suggests", parting["suggests"]
    if (moved := c.get("also_moved")) == []:
        yield "also moved", "no other metric that both logs hold, by 1 % or more"
    for index, each in enumerate(moved or []):
        ours, theirs = ("non-finite" if each[arm] is None else f"{each[arm]:.6g}" for arm in ARMS)
        change = "" if each["delta_pct"] is None else f" ({each['delta_pct']:+.1f} %)"
        start = place(each["first_step"], "steps")
        yield "" if index else "also moved", f"{each['metric']}: {ours} to {theirs}{change}, from {start}"


def at_end(c: Json) -> bool:
    return bool(c["window"]["text"] == END)


def given_name(c: Json, arm: str) -> str | None:
    """A launched arm's name, or the one that the command line gave or implied."""
    name: str | None = c["arms"][arm]["name"] if "arms" in c else c.get("names", {}).get(arm)
    return name


def final(c: Json, arm: str) -> str:
    """The mean of the arm's last values; empty where there is none."""
    value = c.get("final", {}).get(arm)
    return "" if value is None else f"{value:.6g}"


def has_lag(c: Json) -> bool:
    """A lag is shown only for a difference that was found."""
    return bool(c["lag"]) and c["verdict"] in ("better", "worse")


def with_interval(estimate: Json, unit: str) -> str:
    delta = amount(estimate["delta"], unit)
    return f"{delta} (95 % interval {between(estimate['ci'], unit)})" if estimate["ci"] else delta


def margin(c: Json) -> str:
    return f"±{c['margin']:g}{' %' if c['unit'] == '%' else ''}"


def notes(c: Json) -> Iterator[str]:
    yield from c["notes"]
    if c["family_size"] > 1:
        yield f"Verdicts are corrected for {c['family_size']} comparisons (Holm); intervals are not."
    if c["runs_needed"] and not c["max_runs"]:
        yield "Add runs once, to a number fixed now. Testing after each new run needs a declared maximum."
    if c["max_runs"] and c["tests"]:
        yield (
            f"Runs may be added up to {c['max_runs']} an arm, so each look tests at "
            f"{100 * c['tests']['level']:.3g} %; intervals are not adjusted."
        )


def family_notes(comparisons: Sequence[Json]) -> list[str]:
    def basis(c: Json) -> str:
        stretch = "at the end of each run" if at_end(c) else f"over {c['window']['text']}"
        return f"{c['metric']} {stretch}, margin {margin(c)}; {_VARIED[c['varied']]}."

    def unguarded(c: Json) -> list[str]:
        return [f"Guards: {_not_found(c)}."] if c.get("guards_not_found") else []

    return grouped(comparisons, [[basis(c), *notes(c), *unguarded(c)] for c in comparisons])


def warnings(comparisons: Sequence[Json]) -> list[str]:
    return grouped(comparisons, [c["warnings"] for c in comparisons])


def open_questions(comparisons: Sequence[Json]) -> Iterator[str]:
    """The reasons that a table of verdicts cannot do without."""
    for c in comparisons:
        if c["verdict"] in ("inconclusive", "diverged"):
            more = f" To settle it: {_runs_needed(c)}." if c["runs_needed"] else ""
            yield f"{c['name']}: {c['reason']}{more}"


def grouped(comparisons: Sequence[Json], remarks: Sequence[Sequence[str]]) -> list[str]:
    """Each remark once, with the comparisons that it is about unless it is about all."""
    lines = []
    for remark in dict.fromkeys(remark for own in remarks for remark in own):
        names = [c["name"] for c, own in zip(comparisons, remarks, strict=True) if remark in own]
        lines.append(remark if len(names) == len(comparisons) else f"{', '.join(names)}: {remark}")
    return lines


def _not_found(c: Json) -> str:
    return f"{' and '.join(c['guards_not_found'])} not found in the logs, so not checked"


def _runs_needed(c: Json) -> str:
    return f"about {c['runs_needed']:,} runs an arm, if the delta and the noise are as measured"


def _lag(lag: Json, axis: str) -> str:
    if lag["value"] is None:
        return f"none, as {lag['reason']}"
    ends = lag["ci"] if lag["value"] > 0 else lag["ci"][::-1]
    low, high = ("unbounded" if end is None else count(abs(end), axis) for end in ends)
    side = "behind" if lag["value"] > 0 else "ahead"
    return f"the candidate is {count(abs(lag['value']), axis)} {axis} {side} (95 % interval {low} to {high})"
