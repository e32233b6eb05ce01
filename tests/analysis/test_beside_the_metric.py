"""What befalls a run outside the numbers that are compared. Each case stands beside a sound twin."""

import dataclasses
import json
import math

import numpy as np
import pytest

import twinrun
from twinrun.analysis.nightly.control_chart import Night, replay
from twinrun.analysis.readers.log import Log, Series
from twinrun.analysis.readers.runs import segments
from twinrun.analysis.readers.runs.curve import build_run

NAN = math.nan
FORMATS = ["log", "csv", "jsonl"]


def rows_of(seed, last=1050):
    noise = np.random.default_rng(seed)
    rows = []
    for step in range(10, last + 1, 10):
        loss = (2 + 8 * step**-0.35) * (1 + noise.normal() * 2e-5)
        rows.append({"step": step, "loss": loss} | ({"val_loss": 1.02 * loss} if step % 100 == 0 else {}))
    return rows


def text_of(rows, format):
    if format == "jsonl":
        return "".join(json.dumps(row) + "\n" for row in rows)
    if format == "csv":
        columns = ("step", "loss", "val_loss")
        return "\n".join(map(",".join, [columns, *([str(row.get(c, "")) for c in columns] for row in rows)]))
    return "".join(
        f"step {row['step']} | {name} {row[name]:.6f}\n" for row in rows for name in row if name != "step"
    )


def sound(rows):
    return rows


def loss_from(step, value):
    return lambda rows: [row | {"loss": value} if row["step"] >= step else row for row in rows]


def no_validation(start, end=math.inf):
    return lambda rows: [
        {"step": row["step"], "loss": row["loss"]} if start < row["step"] < end else row for row in rows
    ]


@pytest.fixture
def compared(tmp_path):
    def compare(edit, format="log", *, both=sound, ending="", at=None, **reading):
        runs = []
        for seed in range(6):
            rows, path = both(rows_of(seed)), tmp_path / f"run{seed}.{format}"
            path.write_text(text_of(rows, format) if seed < 3 else text_of(edit(rows), format) + ending)
            runs += twinrun.read(path, **reading)
        return twinrun.compare(runs[:3], runs[3:], at=at)

    return compare


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("last", [1000, 1050, 1100])
def test_validation_may_end_up_to_one_interval_before_training(compared, format, last):
    def both(rows):
        return [*rows[:100], *({"step": step, "loss": 2.7} for step in range(1010, last + 1, 10))]

    result = compared(sound, format, both=both, metric="val_loss")
    assert result.meets("equivalent")
    assert not result.warnings


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("at", [None, "end"])
def test_validation_that_stops_early_passes_nothing(compared, format, at):
    stopped = compared(sound, format, both=no_validation(500), metric="val_loss", at=at)
    assert not stopped.meets("no-regression")
    assert "training goes on to step 1050" in stopped.warnings[0]
    broken = compared(loss_from(800, NAN), format, both=no_validation(500), metric="val_loss", at=at)
    assert broken.verdict == "diverged"
    assert "step 800" in broken.reason


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "edit",
    [
        loss_from(1020, NAN),
        loss_from(1010, 11.0),
        lambda rows: [*rows[:70], {"step": 710, "loss": NAN}, *rows[60:]],
    ],
    ids=["nan", "blow-up", "restart"],
)
def test_what_befalls_the_training_loss_counts_for_validation(compared, format, edit):
    assert compared(edit, format, metric="val_loss").verdict == "diverged"


@pytest.mark.parametrize(
    ("earlier", "last", "passes", "warnings"),
    [
        (1, 1, ["equivalent", "not-worse"], 0),
        (0.95, 0.95, ["not-worse"], 1),
        (0.9, 1.05, [], 1),
    ],
    ids=["sound", "lower", "lower, but higher at the end"],
)
def test_a_validation_loss_that_moves_is_named_once(compared, earlier, last, passes, warnings):
    def moved(rows):
        return [
            row | {"val_loss": row["val_loss"] * (last if row["step"] == 1000 else earlier)}
            if "val_loss" in row
            else row
            for row in rows
        ]

    result = compared(moved, both=lambda rows: rows[:100])
    assert [gate for gate in ("equivalent", "not-worse") if result.meets(gate)] == passes
    assert sum("val_loss is" in warning for warning in result.warnings) == warnings


@pytest.mark.parametrize(("jitter", "last", "flagged"), [(0.0001, 1.05, 40), (0.02, 1, 0)])
def test_the_last_evaluation_counts_unless_evaluations_jitter_as_much(jitter, last, flagged):
    noise, steps = np.random.default_rng(0), np.arange(1, 1001)

    def run(name, last):
        losses = 2 + 8 * steps**-0.35
        held_out = losses[4::5] * noise.normal(1, jitter, 200) * np.append(np.ones(199), last)
        return dataclasses.replace(
            twinrun.Run.from_arrays(steps, losses * noise.normal(1, 0.01, 1000), name=name),
            validation=(twinrun.Run.from_arrays(steps[4::5], held_out, metric="val_loss"),),
        )

    results = [twinrun.compare([run("old", 1)], [run("new", last)]) for _ in range(40)]
    assert sum(any("val_loss is" in text for text in result.warnings) for result in results) == flagged


def test_a_rise_in_training_that_validation_saw_is_judged_by_validation(compared):
    def doubled(rows):
        return [row | {"loss": 2 * row["loss"]} if row["step"] >= 600 else row for row in rows]

    assert compared(doubled, metric="val_loss").meets("equivalent")


def test_a_table_may_fill_an_evaluations_row_with_nan(compared):
    def filled(rows):
        return [row | {"loss": NAN} if "val_loss" in row else row for row in rows]

    assert compared(filled, "csv", metric="val_loss").meets("equivalent")
    assert compared(loss_from(1020, ""), "csv", metric="val_loss").verdict == "diverged"


@pytest.mark.parametrize(("interval", "planned"), [(1, None), (10, 1000)])
def test_validation_that_is_counted_in_epochs_has_not_stopped(interval, planned):
    steps = np.arange(1.0, 1001)
    series = {"loss": Series(steps, 3 - steps / 1e3), "val_loss": Series(steps[:5] * interval, steps[:5])}
    assert build_run(Log(format="TensorBoard", series=series), "val_loss").planned_steps == planned


@pytest.mark.parametrize(("edit", "verdict"), [(sound, "equivalent"), (loss_from(520, NAN), "diverged")])
def test_stitched_validation_keeps_the_nan_of_a_segment(tmp_path, edit, verdict):
    runs = []
    for seed in range(4):
        rows, parts = rows_of(seed), []
        for index, part in enumerate([edit(rows[:53]) if seed > 1 else rows[:53], rows[50:]]):
            (path := tmp_path / f"run{seed}-{index}.log").write_text(text_of(part, "log"))
            parts += twinrun.read(path, metric="val_loss")
        runs += segments.stitch(parts)
    assert twinrun.compare(runs[:2], runs[2:]).verdict == verdict


def test_a_hole_in_a_short_validation_curve_passes_nothing(compared):
    assert not compared(no_validation(200, 1000), metric="val_loss").meets("no-regression")
    assert compared(no_validation(600, 800), metric="val_loss").meets("equivalent")


@pytest.mark.parametrize("number", [r"[\d.]+", r"\d\.\d{6}"])
def test_a_pattern_of_digits_hides_no_nan(compared, number):
    pattern = rf"step (?P<step>\d+) \| loss (?P<loss>{number})"
    assert compared(loss_from(1050, NAN), pattern=pattern).verdict == "diverged"
    assert compared(sound, pattern=pattern, ending="step 1060 | limit inf\n").meets("equivalent")


@pytest.mark.parametrize(
    ("ending", "verdict"),
    [
        ("step 1053: loss is NaN, aborting", "diverged"),
        ("Traceback (most recent call last):\nFloatingPointError: NaN detected in loss", "diverged"),
        ("Done, with no NaN loss", "equivalent"),
        ("Batches with NaN loss: 0", "equivalent"),
    ],
)
def test_a_nan_that_is_reported_in_words(compared, ending, verdict):
    assert compared(sound, ending=ending + "\n").verdict == verdict

    assert not compared(sound, ending="Done\n").warnings


@pytest.mark.parametrize(("factor", "passes"), [(0.8, True), (0.5, False), (0.001, False)])
def test_a_loss_that_is_too_good_passes_nothing(compared, factor, passes):
    result = compared(lambda rows: [row | {"loss": row["loss"] * factor} for row in rows])
    assert result.verdict == "better"
    assert result.meets("not-worse") == result.meets("no-regression") == passes


@pytest.mark.parametrize(("ending", "state"), [(0.002, "steady"), (0.02, "jump")])
def test_a_night_that_ends_badly_alarms(ending, state):
    nights = [Night({"window": level, "last_tenth": level}) for level in [0.001, -0.001] * 5]
    assert replay([*nights, Night({"window": 0.001, "last_tenth": ending})])[-1].state == state
