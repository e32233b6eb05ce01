"""Logs that must not pass a gate, each beside a sound twin that must. A pass has to be earned."""

import dataclasses
import json
import math
import random
import re
import shutil
from pathlib import Path

import pytest
from spoilt_logs import OUT_OF_MEMORY, SPOILINGS, STEPS, WORSENINGS, cut, scaled, sound

import twinrun
from twinrun.analysis.checks.caveats import EFFECTS, REQUIREMENTS
from twinrun.analysis.comparing.gate import gate_of
from twinrun.analysis.comparing.result import result_of
from twinrun.analysis.comparing.rules import RULES
from twinrun.cli import main

BASELINE, CANDIDATE = [sound(seed) for seed in (1, 2, 3)], [sound(seed) for seed in (4, 5, 6)]
ALL = set(REQUIREMENTS)


def write(name, logs):
    paths = [Path(f"{name}-{index}.log") for index in range(len(logs))]
    for path, log in zip(paths, logs, strict=True):
        path.write_text(log.text())
    return list(map(str, paths))


@pytest.fixture
def compared(tmp_path, monkeypatch, capsys):
    """The requirements that the first candidate meets, and its comparison. A refusal meets none."""
    monkeypatch.chdir(tmp_path)

    def call(baseline, *candidates, flags=()):
        named = [["--candidate", f"b{at}", *write(f"b{at}", logs)] for at, logs in enumerate(candidates)]
        status = main(
            ["compare", "-a", *write("a", baseline), *(w for words in named for w in words), *flags, "--json"]
        )
        out, err = capsys.readouterr()
        if status == 2:
            return set(), err
        (found,) = [found for found in json.loads(out)["comparisons"] if found["name"] == "b0"]
        return {requirement for requirement, is_met in found["meets"].items() if is_met}, found

    return call


@pytest.mark.parametrize("runs", [1, 3])
@pytest.mark.parametrize("spoiling", [*SPOILINGS, *WORSENINGS, None])
def test_a_spoilt_candidate_passes_nothing(compared, spoiling, runs):
    spoil = (SPOILINGS | WORSENINGS).get(spoiling, lambda log: log)
    assert compared(BASELINE[:runs], list(map(spoil, CANDIDATE[:runs])))[0] == (set() if spoiling else ALL)


@pytest.mark.parametrize("spoiling", sorted(SPOILINGS.keys() - {"rollback"}))
def test_so_does_a_spoilt_baseline(compared, spoiling):
    assert compared(list(map(SPOILINGS[spoiling], BASELINE)), CANDIDATE)[0] == set()


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize(("last", "passes"), [(197, set()), (STEPS, ALL)])
def test_an_error_counts_unless_it_follows_the_last_step(compared, planned, last, passes):
    baseline, candidate = ([sound(seed, planned=planned)] for seed in (1, 2))
    assert compared(baseline, list(map(cut(last, OUT_OF_MEMORY), candidate)))[0] == passes


@pytest.mark.parametrize(("planned", "passes"), [(True, set()), (False, ALL)])
def test_a_run_that_is_killed_just_short_of_its_plan(compared, planned, passes):
    assert compared([sound(1, planned=planned)], [cut(197)(sound(2, planned=planned))])[0] == passes


@pytest.mark.parametrize(("last", "verdict"), [(80, "inconclusive"), (STEPS, "worse")])
def test_a_baseline_that_crashed_does_not_make_a_worse_candidate_better(compared, last, verdict):
    baseline, candidate = list(map(cut(last), BASELINE)), list(map(scaled(1.01), CANDIDATE))
    passed, found = compared(baseline, candidate, flags=["--at", "end"])
    assert (passed, found["verdict"]) == (set(), verdict)


@pytest.mark.parametrize("clock", ["", "".join(f"[12:00:0{second}] saved\n" for second in range(4))])
@pytest.mark.parametrize("timed", [False, True])
def test_a_copy_is_known_by_its_times(compared, timed, clock):
    log = sound(1, timed=timed, ending=clock)
    assert compared([log], [log])[0] == (set() if timed or clock else ALL)


def retimed(log, runs):
    """Runs of a deterministic trainer."""
    return [
        log.each_row(lambda row, run=run: row | {"step_time_ms": run + row["step"]}) for run in range(runs)
    ]


def test_a_deterministic_rerun_is_no_copy(compared):
    first, *others = retimed(sound(1), 4)
    assert compared([first], others)[1]["verdict"] == "identical"


def test_copies_do_not_make_a_deterministic_trainer(compared):
    ours, theirs, flags = sound(1, sd=1e-6), sound(2, sd=1e-6), ["--metric", "val_loss"]
    assert "equivalent" not in compared([ours] * 3, [theirs] * 3, flags=flags)[0]
    assert compared(retimed(ours, 3), retimed(theirs, 3), flags=flags)[0] == ALL


@pytest.mark.parametrize("metric", ["loss", "val_loss"])
@pytest.mark.parametrize(("factor", "passes"), [(1.03, False), (1.003, False), (1.0002, True)])
def test_a_deterministic_trainer_that_is_worse(compared, metric, factor, passes):
    worse = scaled(factor, since=1, metric=metric)(sound(1))
    assert ("no-regression" in compared([sound(1)] * 3, [worse] * 3, flags=["--metric", metric])[0]) == passes


@pytest.mark.parametrize("runs", [2, 3])
def test_one_stray_run_hides_no_regression(compared, runs):
    stray = scaled(1.05)
    passed, found = compared(BASELINE[:runs], [stray(CANDIDATE[0]), *CANDIDATE[1:runs]])
    assert (passed, found["rule"], "b0-0.log" in found["reason"]) == (set(), "stray_run", True)
    assert (
        compared([stray(BASELINE[0]), *BASELINE[1:runs]], list(map(scaled(1.01), CANDIDATE[:runs])))[0]
        == set()
    )


def test_harmless_candidates_do_not_excuse_one_that_fails_alone(compared):
    def noisy(first):
        return [scaled(1 + 0.002 * rank)(sound(first + rank)) for rank in range(3)]

    marginal = list(map(scaled(1.005), noisy(4)))
    passed, found = compared(noisy(1), marginal, noisy(7), noisy(10), noisy(13))
    assert (compared(noisy(1), marginal)[1]["verdict"], found["verdict"], passed) == (
        "worse",
        "inconclusive",
        set(),
    )
    assert compared(noisy(1), noisy(7), noisy(10), noisy(13))[0] == {"no-regression"}


@pytest.mark.parametrize(("name", "status"), [("gpu", 2), ("worker_", 2), ("seed", 0)])
def test_the_ranks_of_one_run_are_no_replicates(tmp_path, monkeypatch, name, status):
    monkeypatch.chdir(tmp_path)
    ranks = [shutil.move(path, f"{name}{rank}.log") for rank, path in enumerate(write("a", BASELINE))]
    assert main(["compare", "-a", *ranks, "-b", *write("b", CANDIDATE)]) == status


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [(120, 120, "equivalent"), (STEPS + 1, 120, "diverged"), (60, 120, "diverged")],
)
def test_a_rise_that_all_runs_share_is_a_change_of_data(compared, ours, theirs, verdict):
    arms = (list(map(scaled(1.8, since=step), arm)) for step, arm in ((ours, BASELINE), (theirs, CANDIDATE)))
    assert compared(*arms)[1]["verdict"] == verdict


def drawn(seed):
    """Two arms with at most one flaw, and the same after several spoilings and copies."""
    draw = random.Random(seed)
    sd, timed = draw.choice([5e-5, 1e-3]), draw.random() < 0.5
    flaw = draw.choice([lambda log: log, scaled(1.003), *WORSENINGS.values(), *SPOILINGS.values()])
    arms = [
        [sound(draw.getrandbits(32), sd=sd, timed=timed) for _ in range(draw.choice([1, 1, 2, 3]))]
        for _ in "ab"
    ]
    arms[1] = list(map(flaw, arms[1]))
    spoilt = [list(arm) for arm in arms]
    for _ in range(draw.randint(1, 3)):
        side, kind = draw.randrange(2), draw.choice(["spoil", "spoil", "copy", "copy across"])
        arm, at = spoilt[side], draw.randrange(len(spoilt[side]))
        if kind == "spoil":
            # A guard that no log has, or a length that all share, is no flaw that a tool could see.
            choices = (
                SPOILINGS | WORSENINGS if side else {k: v for k, v in SPOILINGS.items() if v is not flaw}
            )
            name = draw.choice(sorted(choices))
            if name not in ("cut", "lost guard") or sum(map(len, arms)) > 2 or spoilt == arms:
                arm[at] = choices[name](arm[at])
        else:
            spoilt[side if kind == "copy" else 1 - side].append(arm[at])
    return arms, spoilt


@pytest.mark.parametrize("seed", range(60))
def test_no_spoiling_copy_or_added_candidate_turns_a_failure_into_a_pass(compared, seed):
    arms, spoilt = drawn(seed)
    more = [[sound(100 + 3 * other + run) for run in range(3)] for other in range(2 * (seed % 6 == 0))]
    assert compared(*spoilt, *more)[0] <= compared(*arms)[0]


@pytest.mark.parametrize("seed", range(12))
def test_nor_does_any_for_a_nightly_history(tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("twinrun.report.drawing.history_chart.history_figure", lambda result: b"")
    (earlier, (tonight, *_)), (_, (spoilt, *_)) = drawn(seed)
    statuses = []
    for folder, night in (("plain", tonight), ("spoilt", spoilt)):
        statuses.append([main(["track", folder, path]) for path in write(folder, [*earlier, night])][-1])
    assert statuses[1] or not statuses[0]


@pytest.fixture
def checked(tmp_path, monkeypatch, capsys):
    """Run `check` on a command that prints these logs, one for each seed."""
    monkeypatch.chdir(tmp_path)

    def call(name, baseline, candidate):
        for arm, logs in (("a", baseline), ("b", candidate)):
            write(f"{name}{arm}", logs)
        Path("train.sh").write_text('for last; do :; done; cat "$last-$(($1 - 1)).log"\n')
        words = ["trainer=command", "trainer.command=sh train.sh {seed}", f"steps={STEPS}", "seed=1"]
        status = main(["check", *words, f"+baseline.args=[{name}a]", f"+arm.args=[{name}b]", "--json"])
        out, err = capsys.readouterr()
        assert out, err
        return status, json.loads(out)

    return call


@pytest.mark.slow
def test_check_judges_each_log_as_compare_does(checked):
    status, found = checked("sound", BASELINE, CANDIDATE)
    assert (status, found["training"]["steps_trained"]) == (0, 2 * STEPS)
    verdicts = {}
    for index, name in enumerate(["rollback", "crash", "stall", "nan in validation"]):
        status, found = checked(f"case{index}", BASELINE, list(map(SPOILINGS[name], CANDIDATE)))
        verdicts[name] = status, found["loss"] and found["loss"]["comparisons"][0]["rule"]
    assert verdicts.pop("crash")[0] != 0
    assert verdicts == {
        "rollback": (1, "diverged"),
        "stall": (1, "stalled"),
        "nan in validation": (1, "diverged"),
    }


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_no_spoiling_turns_a_failed_check_into_a_pass(checked, seed):
    plain, spoilt = (
        checked(name, *((3 * arm)[:3] for arm in arms))[0]
        for name, arms in zip("ps", drawn(seed), strict=True)
    )
    assert spoilt or not plain


@pytest.mark.parametrize("seed", range(10))
def test_no_wording_of_a_message_changes_a_result(tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)
    arms = [
        [run for path in write(name, logs) for run in twinrun.read(path)]
        for name, logs in zip("ab", drawn(seed)[0], strict=True)
    ]
    bait = (
        "Restart: the step goes back from 9 to 2.",
        "It is one of 2 runs in its file",
        "have equal curves, so",
    )
    plain = result_of([twinrun.compare(*arms)])
    (found,) = result_of(
        [twinrun.compare(*([dataclasses.replace(run, warnings=bait) for run in arm] for arm in arms))]
    ).comparisons
    caveats = [dataclasses.replace(caveat, text="?") for caveat in found.caveats]
    reworded = dataclasses.replace(found, reason="?", warnings=[], objections={}, caveats=caveats)
    assert (found.rule, found.first_difference) == (
        plain.comparisons[0].rule,
        plain.comparisons[0].first_difference,
    )
    for requirement in REQUIREMENTS:
        again = dataclasses.replace(plain, comparisons=[reworded])
        assert gate_of(again, requirement).outcome == gate_of(plain, requirement).outcome


def test_the_docs_print_the_table_of_rules_and_every_caveat():
    page = (Path(__file__).parents[2] / "docs/verdicts.md").read_text()
    rules, conditions = (
        page.split(f"\n## {title}\n")[1].split("\n## ")[0] for title in ("The rules", "Gate a change")
    )
    listed = re.findall(r"^\| `(\w+)` \| .* \| (?:`(\w+)`|A difference) \|$", rules, re.MULTILINE)
    assert listed == [(rule.name, rule.verdict or "") for rule in RULES]
    rows = dict(re.findall(r"^\| `(\w+)` \| (.*)$", conditions, re.MULTILINE))
    assert [kind for kind, effect in EFFECTS.items() if f"`{kind}`" not in rows[effect.condition]] == []


@pytest.mark.parametrize(
    ("factors", "passes"),
    [
        ((1.02, 1.05, 1.2), set()),
        ((1, 1, 3), set()),
        ((0.9, 0.9, 0.9), ALL - {"equivalent"}),
        ((1, 1, 1), ALL),
    ],
)
def test_validation_runs_that_climb_apart_do_not_excuse_each_other(compared, factors, passes):
    candidate = [
        scaled(factor, metric="val_loss")(log) for factor, log in zip(factors, CANDIDATE, strict=True)
    ]
    assert compared(BASELINE, candidate)[0] == passes
    assert compared(BASELINE, candidate, flags=["--skip-guard", "validation"])[0] == ALL


@pytest.mark.parametrize("name", ["best_val_loss", "val_loss"])
def test_infinity_before_the_first_evaluation_is_no_divergence(compared, name):
    arms = (
        [dataclasses.replace(log, rows=({"step": 0, name: math.inf}, *log.rows))] for log in CANDIDATE[:2]
    )
    assert compared(*arms)[0] == ALL


@pytest.mark.parametrize(("second", "passes"), [(0, set()), (1, ALL)])
def test_a_copy_that_lacks_a_line_is_still_a_copy(compared, second, passes):
    def stamped(log, second):
        return log.each_row(lambda row: row | {"timestamp": 2 * row["step"] + second})

    assert compared([stamped(sound(1), 0)], [cut(199)(stamped(sound(1), second))])[0] == passes


@pytest.mark.parametrize(("rises", "passes"), [((1.03, 1.06), False), ((0.995, 1.01), True)])
def test_two_noisy_runs_do_not_pass_what_one_would_fail(compared, rises, passes):
    arms = (
        [scaled(rise)(sound(seed)) for seed, rise in enumerate(arm_rises, 9 * at)]
        for at, arm_rises in enumerate([(0.993, 1.007), rises])
    )
    assert ("no-regression" in compared(*arms)[0]) == passes


@pytest.mark.parametrize("flaw", ["higher validation", "skipped steps", "blow-up", None])
def test_a_history_that_has_learnt_sees_what_compare_sees(tmp_path, monkeypatch, flaw):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("twinrun.report.drawing.history_chart.history_figure", lambda result: b"")
    flaws = (
        SPOILINGS | WORSENINGS | {"blow-up": lambda log: scaled(0.4, since=60)(scaled(2.5, since=40)(log))}
    )
    nights = [*map(sound, range(1, 10)), flaws.get(flaw, lambda log: log)(sound(10))]
    *earlier, last = (main(["track", "history", path]) for path in write("night", nights))
    assert (any(earlier), bool(last)) == (False, bool(flaw))
