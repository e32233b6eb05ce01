import json
import math
from pathlib import Path

import numpy as np
import pytest
from synthetic_runs import SD, STEPS, arm, as_json, changed, edited, pct, run, shortened, warned, with_guard

from twinrun import Floor, InputError, Run, compare, noise_floor
from twinrun.analysis.stats.estimate import Noise
from twinrun.analysis.stats.floor import combine, digest

FROZEN = Path(__file__).parents[1] / "frozen" / "v1" / "floor.json"
RERUNS = arm("f", runs=6)
FLOOR = noise_floor([RERUNS])
ONE_EACH = [run("a")], [run("b", pct(0.2))]


def test_one_set_gives_its_sd():
    assert (FLOOR.sd_pct, FLOOR.df) == (pytest.approx(100 * SD), 5)


def test_two_sets_are_pooled_and_their_means_play_no_part():
    floor = noise_floor([RERUNS, arm("g", 0.3, runs=12, sd=2 * SD)])
    assert (floor.sd_pct, floor.df) == (pytest.approx(100 * SD * math.sqrt((5 + 11 * 4) / 16)), 16)


def test_smyths_fit_recovers_the_prior():
    random = np.random.default_rng(0)
    variances = 2.0**2 * 4 / random.chisquare(4, 20_000)
    fitted = combine([Noise(sd, 5) for sd in np.sqrt(variances * random.chisquare(5, variances.size) / 5)])
    assert (fitted.sd, fitted.df) == pytest.approx((2, 4), rel=0.04)


def test_degrees_of_freedom_are_capped_before_the_sd_is_fitted():
    fitted = combine([Noise(1, 40)] * 3)
    # digamma(x) - ln(x) is -0.10332 at 5 and -0.02521 at 20.
    assert (fitted.sd, fitted.df) == (pytest.approx(math.exp((0.02521 - 0.10332) / 2), rel=1e-4), 10)


def test_a_floor_claims_no_more_degrees_of_freedom_than_its_runs_have():
    assert combine([Noise(1, 1)] * 3).df == 3


def test_a_floor_lets_one_run_be_tested_against_one():
    result = compare(*ONE_EACH, floor=FLOOR)
    assert (result.verdict, result.warnings) == ("worse", [])
    assert pct(result.ci_pct[1]) - pct(0.2) == pytest.approx(2.5705818 * SD * math.sqrt(2))
    assert compare([run("a")], [run("b", 1e-6)], floor=FLOOR).verdict == "inconclusive"


def test_the_last_tenth_has_a_floor_of_its_own():
    floor = noise_floor([[run(f"f{i}", SD * i * np.where(STEPS < 900, 1, 5)) for i in range(3)]])
    assert floor.noise["last_tenth"].sd == pytest.approx(5 * SD)


@pytest.mark.parametrize(("sd", "dropped"), [(10 * SD, True), (SD, False), (SD / 100, False)])
def test_a_floor_is_dropped_for_noisier_arms(sd, dropped):
    arms = arm("a", sd=sd), arm("b", sd=sd)
    result = compare(*arms, floor=FLOOR)
    assert warned(result, "floor was dropped") == dropped
    assert as_json(result)["floor"]["used"] != dropped
    assert (result.ci_pct == compare(*arms).ci_pct) == dropped


@pytest.mark.parametrize(
    ("made", "used", "message"),
    [
        ({"window": "20%:100%"}, {}, "window 20%:100%"),
        ({"varied": "rounding"}, {"varied": "seed"}, "differ by rounding"),
        ({"varied": "seed"}, {"varied": "rounding"}, "differ by seed"),
        ({}, {"paired": True}, "unpaired runs"),
        ({}, {"margin_abs": 0.01}, "in percent"),
        ({"absolute": True}, {}, "own units"),
    ],
)
def test_a_floor_of_something_else_is_refused(made, used, message):
    with pytest.raises(InputError, match=f"floor does not fit.*{message}"):
        compare(*ONE_EACH, floor=noise_floor([RERUNS], **made), **used)


@pytest.mark.parametrize(
    ("made", "used"),
    [
        ({"window": "50.0%:"}, {}),
        ({"varied": "seed"}, {"varied": "seed"}),
        ({"absolute": True}, {"margin_abs": 0.001}),
    ],
)
def test_a_floor_that_fits(made, used):
    result = compare(*ONE_EACH, floor=noise_floor([RERUNS], **made), **used)
    assert (result.verdict, result.warnings) == ("worse", [])


def test_a_floor_of_another_metric_is_refused():
    with pytest.raises(InputError, match="metric 'val_loss'"):
        compare(*ONE_EACH, floor=noise_floor([arm("f", metric="val_loss")]))


def test_a_floor_of_a_known_kind_warns_of_runs_of_an_unknown_kind():
    assert warned(compare(*ONE_EACH, floor=noise_floor([RERUNS], varied="rounding")), "unknown for the arms")


def test_a_paired_floor_is_of_the_differences():
    seeds = [run(f"s{i}", 0.01 * i) for i in range(3)]
    twins = [run(f"t{i}", (0.01 + SD) * i) for i in range(3)]
    floor = noise_floor([seeds, twins], paired=True)
    assert (floor.sd_pct, floor.df) == (pytest.approx(100 * SD), 2)
    one_pair = [run("a", 0.1)], [run("b", 0.1 + pct(0.2))]
    assert compare(*one_pair, floor=floor, paired=True).verdict == "worse"
    with pytest.raises(InputError, match="for paired runs"):
        compare(*one_pair, floor=floor)
    with pytest.raises(InputError, match="sets in twos"):
        noise_floor([seeds], paired=True)


def test_a_floors_own_run_is_known_under_another_name_and_after_more_training():
    early = noise_floor([[shortened(rerun, 900) for rerun in RERUNS]])
    for floor in (FLOOR, early):
        with pytest.raises(InputError, match="'copy' is one of the floor's own reruns"):
            compare(changed(RERUNS[:1], name="copy"), [run("b")], floor=floor)


def test_a_floor_does_not_speak_for_a_run_cut_short():
    with pytest.raises(InputError, match=r"floor does not fit.*'b'"):
        compare([run("a")], [shortened(run("b", 0.01), 700)], floor=FLOOR)
    assert compare([run("a")], [shortened(run("b", 0.01), 900)], floor=FLOOR).verdict == "worse"


@pytest.mark.parametrize(("length", "warns"), [(2100, True), (1900, False), (490, True), (510, False)])
def test_run_lengths_that_differ_by_more_than_2x(length, warns):
    steps = np.arange(1, length + 1)
    assert warned(compare(arm("a", steps=steps), arm("b", steps=steps), floor=FLOOR), "more than 2x") == warns
    assert warned(noise_floor([RERUNS, arm("g", steps=steps)]), "more than 2x") == warns


def test_runs_logged_less_often_than_the_floors_get_a_warning():
    sparse = STEPS[49::50]
    assert warned(compare(arm("a", steps=sparse), arm("b", steps=sparse), floor=FLOOR), "fewer batches")


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        ([], "list of sets"),
        (RERUNS, "list of one or more runs"),
        ([RERUNS[:1]], "'f0' is alone"),
        ([[run("x"), run("y")]], "'x' have no variance"),
        ([RERUNS, [run("x"), run("y")]], "'x' have no variance"),
        ([[*RERUNS, shortened(run("x"), 700)]], "'x' shares only"),
        ([[*RERUNS, edited(run("x"), 5, np.nan)]], "'x' went non-finite"),
        ([[*RERUNS, RERUNS[0]]], "'f0' is given twice"),
        ([RERUNS, changed(RERUNS)], "in two sets"),
        ([RERUNS, arm("g", metric="val_loss")], "different metrics"),
    ],
)
def test_reruns_that_give_no_floor(sets, message):
    with pytest.raises(InputError, match=message):
        noise_floor(sets)


def test_reruns_that_end_before_the_window_give_no_floor():
    with pytest.raises(InputError, match="before the window does"):
        noise_floor([RERUNS], window="500:2000")


def test_copies_add_nothing_to_a_floor():
    floor = noise_floor([RERUNS + changed(RERUNS)])
    assert (floor.df, warned(floor, "count as one run")) == (5, True)


def test_a_floor_survives_storage(tmp_path):
    floor = noise_floor([with_guard(arm("f"), [1, 1.1, 1.2])], varied="seed")
    floor.save(tmp_path / "floor.json")
    assert Floor.load(tmp_path / "floor.json") == floor


def test_the_first_format_still_opens():
    floor = Floor.load(FROZEN)
    assert (floor.sd_pct, floor.df) == (pytest.approx(0.02), 2)
    assert compare(*ONE_EACH, floor=floor).verdict == "worse"


@pytest.mark.parametrize(
    "damage",
    [
        {"noise": {}},
        {"noise": {"window": {"sd": 0, "df": 2}}},
        {"noise": {"window": {"sd": math.nan, "df": 2}}},
        {"noise": []},
        {"window": "x"},
        {"varied": "luck"},
        {"paired": "no"},
        {"runs": [1]},
    ],
)
def test_a_damaged_floor_is_refused(tmp_path, damage):
    stored = json.loads(FROZEN.read_text())
    stored["floor"] |= damage
    (tmp_path / "floor.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match="damaged"):
        Floor.load(tmp_path / "floor.json")


@pytest.mark.parametrize(
    ("points", "stored"),
    [(300, "cad8e561cbce04d9a8c6b26c5bd46a2a"), (2500, "04c8e353085e185e39d88a9d912dbf6a")],
)
def test_a_run_has_the_digest_that_format_1_stored(points, stored):
    steps = np.arange(1.0, 2501)
    exact_on_any_cpu = 8 - steps / 512
    assert digest(Run.from_arrays(steps, exact_on_any_cpu, name="line"), points) == stored
