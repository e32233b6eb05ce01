import pytest
from synthetic_runs import arm, as_json, changed, edited, pct, run, shortened, warned

from twinrun import InputError, compare, noise_floor


def test_the_same_run_twice_is_refused():
    baseline = arm("a")
    for candidate in ([baseline[0]], changed(arm("b"), location="one.log")):
        with pytest.raises(InputError, match=r"'[ab]\d' is given twice"):
            compare(baseline, candidate)


def test_runs_may_share_a_name():
    assert compare(changed(arm("a"), name="run"), changed(arm("b"), name="run")).verdict == "equivalent"


def test_a_name_in_both_arms_is_told_apart():
    with pytest.raises(InputError, match=r"'train.log \(candidate\)' has loss = 0"):
        compare([run("train.log")], [edited(run("train.log"), 5, 0)])


@pytest.mark.parametrize("bad", [[], None, "a.csv", ["a.csv"], run("a")])
def test_an_arm_is_a_list_of_runs(bad):
    with pytest.raises(InputError, match="baseline must be a list"):
        compare(bad, arm("b"))


def test_copies_do_not_narrow_the_interval():
    baseline, candidate = arm("a"), arm("b", pct(0.05))
    honest = compare(baseline, candidate)
    padded = compare(baseline + changed(baseline), candidate + changed(candidate))
    assert padded.ci_pct == honest.ci_pct
    assert (warned(padded, "count as one run"), honest.warnings) == (True, [])
    assert [replicate["counted"] for replicate in as_json(padded)["baseline"]] == [True] * 3 + [False] * 3


def test_a_shorter_copy_is_the_same_run():
    result = compare([run("a"), shortened(run("copy"), 900)], [run("b", pct(1))])
    assert (result.verdict, warned(result, "'a' and 'copy'")) == ("inconclusive", True)


def test_a_repeated_pair_counts_once():
    baseline, candidate = arm("a"), arm("b")
    padded = compare(baseline + changed(baseline[:1]), [*candidate, run("b3", 0.01)], paired=True)
    assert padded.ci_pct == compare(baseline, candidate, paired=True).ci_pct
    assert warned(padded, "one pair")


def test_a_curve_in_both_arms_bars_equivalence():
    baseline = arm("a")
    result = compare(baseline, [*arm("b", runs=2), *changed(baseline[:1], name="copy")])
    assert (result.verdict, warned(result, "'a0' and 'copy'")) == ("inconclusive", True)


@pytest.mark.parametrize(
    "metrics", [("loss", "val_loss"), ("lm loss", "grad_norm"), ("lm loss", "load_balancing_loss")]
)
def test_mixed_metrics_are_refused(metrics):
    with pytest.raises(InputError, match=f"'b0' holds '{metrics[1]}'"):
        compare(arm("a", metric=metrics[0]), arm("b", metric=metrics[1]))


@pytest.mark.parametrize("metrics", [("lm loss", "train/loss"), ("lm loss validation", "eval_loss")])
def test_one_loss_under_two_names_gets_a_warning(metrics):
    assert warned(compare(arm("a", metric=metrics[0]), arm("b", metric=metrics[1])), "taken to be one metric")


def test_the_runs_own_warnings_and_settings_are_carried():
    baseline = arm("a", settings={"hidden_size": "64"}, warnings=("Cut off.",))
    result = compare(baseline, arm("b", settings={"hidden_size": "128"}))
    assert warned(result, "a0: Cut off.") and warned(result, "hidden_size")
    assert as_json(result)["settings"] == [{"name": "hidden_size", "baseline": "64", "candidate": "128"}]


def seeded(prefix, seeds, key="seed", **more):
    runs = arm(prefix, runs=len(seeds))
    return [
        changed([replicate], settings={key: str(seed), **more})[0]
        for replicate, seed in zip(runs, seeds, strict=True)
    ]


def launched(prefix, seeds, varied):
    return seeded(prefix, seeds, "twinrun.init_fingerprint", **{"twinrun.varied": varied})


@pytest.mark.parametrize(
    ("baseline", "candidate", "varied"),
    [
        (arm("a"), arm("b"), "unknown"),
        (seeded("a", [1, 1]), seeded("b", [1, 1]), "rounding"),
        (seeded("a", [1, 2]), seeded("b", [3, 4]), "seed"),
        (launched("a", [1, 1], "rounding"), launched("b", [1, 1], "rounding"), "rounding"),
        (launched("a", [1, 2], "rounding"), launched("b", [1, 2], "rounding"), "seed"),
    ],
)
def test_what_varied(baseline, candidate, varied):
    result = as_json(compare(baseline, candidate))
    assert result["varied"] == varied
    assert any("one seed" in note for note in result["notes"]) == (varied == "rounding")


@pytest.mark.parametrize(
    "arms",
    [
        (seeded("a", [1, 1]), seeded("b", [2, 2])),
        (launched("a", [1, 1], "rounding"), launched("b", [2, 2], "rounding")),
    ],
)
def test_rounding_noise_cannot_judge_arms_with_different_seeds(arms):
    with pytest.raises(InputError, match="luck would pass for an effect"):
        compare(*arms)


def test_nor_can_a_floor_of_rounding_noise():
    floor = noise_floor([arm("f")], varied="rounding")
    candidate = changed([run("b", pct(1))], settings={"seed": "2"})
    assert compare(seeded("a", [2]), candidate, floor=floor).verdict == "worse"
    with pytest.raises(InputError, match="luck would pass for an effect"):
        compare(seeded("a", [1]), candidate, floor=floor)


def test_two_kinds_of_variation_are_refused():
    with pytest.raises(InputError, match="two kinds of noise"):
        compare(seeded("a", [1, 2]), seeded("b", [1, 1]))
    with pytest.raises(InputError, match="two kinds of noise"):
        compare(seeded("a", [1, 2]), seeded("b", [1, 2]), varied="rounding")


def test_pairs_are_held_to_their_seeds():
    baseline = seeded("a", [1, 2, 3])
    assert compare(baseline, seeded("b", [1, 2, 3]), paired=True).warnings == []
    assert warned(compare(baseline, seeded("b", [1, 3, 2]), paired=True), "'a1' and 'b1' are paired but")
    assert warned(compare(baseline, seeded("b", [1, 2, 3])), "Declaring them paired")
