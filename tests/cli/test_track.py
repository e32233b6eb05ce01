import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from synthetic_runs import SD, STEPS, arm, changed, curve, edited, pct, run, twin, with_guard, write_csv

from twinrun import Floor
from twinrun.analysis.nightly import history
from twinrun.cli import main

FROZEN = Path(__file__).parents[1] / "frozen/v1/history"
NIGHTS = arm("night", runs=10)


@pytest.fixture
def folder(tmp_path):
    """A history of 10 steady nights."""
    return shutil.copytree(FROZEN, tmp_path / "history")


@pytest.fixture
def track(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("twinrun.report.drawing.history_chart.history_figure", lambda result: b"")

    def call(folder, night=None, *flags):
        status = main(
            ["track", str(folder), *write_csv(tmp_path, [night] if night else []), *flags, "--json"]
        )
        out, err = capsys.readouterr()
        return status, json.loads(out) if out else err

    return call


def test_a_history_of_format_1_is_what_its_nights_give(folder, track, tmp_path):
    states = [track(tmp_path / "new", night)[1]["state"] for night in NIGHTS]
    assert states == ["learning"] * 8 + ["steady"] * 2
    stored, fresh = (track(tracked)[1]["nights"] for tracked in (folder, tmp_path / "new"))
    assert [night["value"] for night in stored] == pytest.approx([night["value"] for night in fresh])


def test_a_history_of_format_1_gives_a_floor(folder, track):
    track(folder, run("jumped", 10 * SD))
    floor = Floor.load(folder)
    assert (floor.df, floor.sd_pct) == (9, pytest.approx(100 * SD))


def test_a_jump_exits_1_until_it_is_accepted(folder, track):
    jumped = run("jumped", 10 * SD)
    outcomes = [
        track(folder, jumped),
        track(folder, jumped),
        track(folder, jumped, "--accept"),
        track(folder, run("next", 10.5 * SD)),
    ]
    assert [(status, result["state"], len(result["nights"])) for status, result in outcomes] == [
        (1, "jump", 11),
        (1, "jump", 11),
        (0, "steady", 11),
        (0, "steady", 12),
    ]
    assert "counts once" in outcomes[1][1]["warnings"][0]


def test_a_night_that_diverged_alarms_and_cannot_be_accepted(folder, track):
    broken = edited(run("broken"), 500, np.nan)
    status, result = track(folder, broken)
    assert (status, "non-finite" in result["reason"]) == (1, True)
    assert track(folder, None, "--accept")[0] == 2


@pytest.mark.parametrize(
    ("night", "flags", "message"),
    [
        (run("short", steps=STEPS[:900]), [], "the night before had 1,000"),
        (run("other", metric="val_loss"), ["--metric", "val_loss"], "history is of 'loss'"),
        (run("late"), ["--window", "1:5"], "history is over 50%:100%"),
    ],
)
def test_a_night_that_is_not_of_the_recipe_is_refused_and_not_kept(folder, track, night, flags, message):
    status, error = track(folder, night, *flags)
    assert (status, message in error, len(history.load(folder).nights)) == (2, True, 10)


def test_a_guard_may_not_go_missing(folder, track):
    assert track(folder, with_guard([run("guarded")], [1])[0])[0] == 0
    assert "lacks the guard grad_norm" in track(folder, run("bare", SD))[1]


def test_bad_folders_lose_nothing(folder, track, tmp_path):
    assert "holds no history" in track(tmp_path / "none")[1]
    (tmp_path / "floor.json").write_text("mine")
    assert "would replace" in track(tmp_path, run("a"))[1]
    assert "is a file" in track(tmp_path / "floor.json", run("a"))[1]
    (folder / "history.json").write_text('{"format_version": 1, "history": 3}')
    assert "damaged" in track(folder, run("a"))[1]
    assert (tmp_path / "floor.json").read_text() == "mine" and "3" in (folder / "history.json").read_text()


def test_the_history_is_a_floor_without_its_alarms_or_the_compared_runs(track, tmp_path, capsys):
    # Not the frozen history: a night is known by its exact values, and NumPy's last bit depends on the CPU.
    folder, jumped = tmp_path / "history", run("jumped", 10 * SD)
    for night in [*NIGHTS, jumped]:
        track(folder, night)
    assert (Floor.load(folder).df, Floor.load(folder).sd_pct) == (9, pytest.approx(100 * SD))
    old, new = write_csv(tmp_path, [NIGHTS[-1], jumped])
    assert main(["compare", "-a", old, "-b", new, "--floor", str(folder), "--json"]) == 0
    [result] = json.loads(capsys.readouterr().out)["comparisons"]
    assert (result["verdict"], result["floor"]["df"]) == ("worse", 8)


def test_the_table_and_the_chart(folder, tmp_path, capsys):
    assert main(["track", str(folder), *write_csv(tmp_path, [edited(run("broken"), 9, np.inf)])]) == 1
    printed = capsys.readouterr().out
    assert "night 11: jump" in printed and "night9.csv" in printed
    assert (folder / "history.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_commands_at_once_lose_nothing(tmp_path):
    words = [sys.executable, "-m", "twinrun", "track", tmp_path / "history"]
    started = [
        subprocess.Popen([*words, path], stdout=subprocess.DEVNULL)
        for path in write_csv(tmp_path, NIGHTS[:4])
    ]
    assert [process.wait(timeout=300) for process in started] == [0] * 4
    assert len(history.load(tmp_path / "history").nights) == 4


def states(track, folder, nights):
    return [(status, result["state"]) for status, result in (track(folder, night) for night in nights)]


@pytest.mark.parametrize(("change", "second"), [(30, (1, "jump")), (0.3, (0, "learning"))])
def test_a_gross_change_alarms_on_the_second_night_and_is_no_noise(track, tmp_path, change, second):
    folder = tmp_path / "new"
    assert states(track, folder, [run("first"), run("second", pct(change)), run("third", SD)])[1] == second
    assert (Floor.load(folder).df, Floor.load(folder).sd_pct < 0.2) == (2 - second[0], True)


@pytest.mark.parametrize(
    ("tonight", "state"),
    [
        (twin("b"), "learning"),
        (twin("b", pct(0.3)), "jump"),
        (twin("b", pct(-0.3)), "jump"),
        (twin("b", pct(1) * (STEPS > 900)), "jump"),
        (changed([twin("b")], values=twin("b").values * 1.003)[0], "learning"),
    ],
)
def test_twins_alarm_from_the_second_night(track, tmp_path, tonight, state):
    assert states(track, tmp_path / "new", [twin("a"), tonight])[1] == (int(state == "jump"), state)


def test_an_accepted_night_is_the_twin_of_later_ones(track, tmp_path):
    folder = tmp_path / "new"
    states(track, folder, [twin("a"), twin("b", pct(0.3))])
    assert track(folder, None, "--accept")[0] == 0
    assert states(track, folder, [twin("c", pct(0.3)), twin("d")]) == [(0, "learning"), (1, "jump")]


def test_a_deterministic_recipe_may_log_to_one_path(track, tmp_path):
    found = states(track, tmp_path / "new", [run("night")] * 5 + [run("night", pct(0.1))])
    assert [state for _, state in found] == ["learning"] * 3 + ["steady"] * 2 + ["jump"]
    assert len(history.load(tmp_path / "new").nights) == 6


@pytest.mark.parametrize("timed", [False, True])
def test_yesterdays_log_does_not_pass_again(tmp_path, capsys, timed):
    words = ["track", str(tmp_path / "new"), str(tmp_path / "train.csv")]

    def tonight(seconds):
        rows = (f"{step},{curve(step)}" + f",{seconds + step % 7}" * timed for step in range(1, 50))
        Path(words[-1]).write_text("\n".join(["step,loss" + ",step_time" * timed, *rows, ""]))
        os.utime(words[-1], (seconds, seconds))

    tonight(1)
    assert [main(words), main(words), main(words[:2])] == [0, 2, 0]
    assert "Did tonight's job run?" in capsys.readouterr().err
    tonight(2)
    assert main(words) == 0


def test_a_night_whose_loss_stalled_alarms(folder, track):
    status, result = track(folder, edited(run("stalled"), slice(900, None), curve(900)))
    assert (status, "at every point" in result["reason"]) == (1, True)


def test_a_rise_that_is_accepted_is_the_recipes(track, tmp_path):
    folder, rise = tmp_path / "new", np.log(1.6) * (STEPS > 700)
    assert [track(folder, run("a", rise), *flags)[0] for flags in ([], ["--accept"])] == [1, 0]
    assert states(track, folder, [run("b", rise + SD), run("c", 2.5 * rise)]) == [
        (0, "learning"),
        (1, "jump"),
    ]
