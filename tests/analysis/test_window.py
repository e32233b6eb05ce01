import pytest
from synthetic_runs import STEPS, arm, as_json, warned

from twinrun import InputError, compare, noise_floor
from twinrun.analysis.comparing.procedure import check_declaration
from twinrun.analysis.curves.window import parse_window

ARMS = arm("a", tokens=STEPS * 16.8e6), arm("b", tokens=STEPS * 16.8e6)


@pytest.mark.parametrize(
    ("text", "points"),
    [
        (None, 501),
        ("50%:100%", 501),
        ("8.4B:16.8B", 501),
        ("8400m:", 501),
        ("500:1e3", 501),
        ("500:100%", 501),
        (":10%", 100),
        ("0:1.68B", 100),
        ("1000:1000", 1),
    ],
)
def test_windows_in_each_unit(text, points):
    assert as_json(compare(*ARMS, window=text))["window"]["points"] == points


@pytest.mark.parametrize(
    "text",
    ["", "4B", "1:2:3", "a:b", "-5:10", "9:3", "0:0", "50%:120%", "4:16.8B", "nan:1", "1:1e999", (1, 2)],
)
def test_a_bad_window_is_refused(text):
    with pytest.raises(InputError, match="window"):
        parse_window(text)


@pytest.mark.parametrize("text", ["20B:30B", "2000:3000", "10.2:10.8", "90%:100"])
def test_a_window_with_no_points_is_refused(text):
    with pytest.raises(InputError, match=r"holds no points.*run 'a0'"):
        compare(*ARMS, window=text)


def test_a_window_in_tokens_needs_tokens_or_an_axis_that_large():
    with pytest.raises(InputError, match="'a0' has no rising count of tokens"):
        compare(arm("a"), arm("b"), window="4B:16.8B")
    result = compare(arm("a", steps=STEPS * 16.8e6), arm("b", steps=STEPS * 16.8e6), window="4B:16.8B")
    assert (result.verdict, warned(result, "own x axis")) == ("equivalent", True)


def test_a_window_that_rounds_up_the_last_point_is_covered():
    runs = {"steps": STEPS[24::25], "tokens": STEPS[24::25] * 2**24}
    assert compare(arm("a", **runs), arm("b", **runs), window="4B:16.8B").warnings == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"window": "50:300"}, "does not fit"),
        ({"window": "4B:16.8B"}, "holds no points"),
        ({"margin_pct": 0}, "margin"),
        ({"max_runs": 7}, "one of 2, 3, 4, 5, 6, not 7"),
        ({"varied": "seed"}, "differ by rounding"),
    ],
)
def test_a_declaration_is_checked_before_training(settings, message):
    good = {"steps": 200, "tokens_per_step": 2048, "metric": "lm loss", "varied": "rounding", "max_runs": 4}
    floor = noise_floor([arm("f")], varied="rounding")
    check_declaration(**good, floor=floor)
    with pytest.raises(InputError, match=message):
        check_declaration(**good | settings, floor=None if "window" in settings else floor)
