from pathlib import Path

import pytest
from synthetic_runs import arm, pct, run, write_csv

from twinrun import Floor
from twinrun.cli import main


def test_a_stored_floor_tests_one_run_against_one(tmp_path, capsys):
    floor = str(tmp_path / "floors" / "floor.json")
    assert main(["floor", *write_csv(tmp_path, arm("f", runs=5)), "--out", floor]) == 0
    assert "sd of 0.02 %" in capsys.readouterr().out

    baseline, candidate = write_csv(tmp_path, [run("a"), run("b", pct(0.3))])
    assert main(["compare", "-a", baseline, "-b", candidate, "--floor", floor]) == 0
    assert ": worse" in capsys.readouterr().out
    assert main(["compare", "-a", baseline, "-b", candidate, "--floor", floor, "--window", "1:500"]) == 2
    assert main(["compare", "-a", str(tmp_path / "f0.csv"), "-b", candidate, "--floor", floor]) == 2


@pytest.mark.parametrize(("flags", "sets", "df"), [([], 2, 4), (["--paired"], 1, 2)])
def test_sets_and_settings_are_stored(tmp_path, flags, sets, df):
    first, second = write_csv(tmp_path, arm("f")), write_csv(tmp_path, arm("g", 0.2))
    settings = ["--window", "100:900", "--varied", "seed", "--out", str(tmp_path / "floor.json"), *flags]
    for _ in ("made", "replaced"):
        assert main(["floor", *first, "--set", *second, *settings]) == 0
    floor = Floor.load(tmp_path / "floor.json")
    assert (floor.sets, floor.df, floor.window, floor.varied) == (sets, df, "100:900", "seed")


def test_a_log_is_never_overwritten(tmp_path, capsys):
    paths = write_csv(tmp_path, arm("f"))
    before = Path(paths[0]).read_text()
    assert main(["floor", "--out", *paths]) == 2
    assert "is not a floor" in capsys.readouterr().err
    assert Path(paths[0]).read_text() == before


@pytest.mark.parametrize("runs", [0, 1])
def test_too_few_reruns_store_nothing(tmp_path, runs):
    assert main(["floor", *write_csv(tmp_path, arm("f")[:runs]), "--out", str(tmp_path / "floor.json")]) == 2
    assert not (tmp_path / "floor.json").exists()
