import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from synthetic_runs import SD, STEPS, arm, edited, run, with_guard, write_csv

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
    stored, fresh = (track(each)[1]["nights"] for each in (folder, tmp_path / "new"))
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
