import json

import pytest
from synthetic_runs import SD, STEPS, arm, run

from twinrun import noise_floor
from twinrun.cli import main


def plan(capsys, *flags):
    assert main(["plan", *flags, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_runs_and_gpu_hours_to_find_an_effect(capsys):
    assert main(["plan", "--sd", "0.05", "--effect", "0.16", "--gpu-hours", "1024"]) == 0
    assert "3 runs an arm (6 in all, 6,144 GPU-hours)" in capsys.readouterr().out


@pytest.mark.parametrize(("flags", "power"), [([], 80), (["--power", "95"], 95)])
def test_the_plan_is_the_fewest_runs_with_the_power(capsys, flags, power):
    result = plan(capsys, "--sd", "0.03", "--margin", "0.1", *flags)
    enough = [option["runs_per_arm"] for option in result["options"] if option["power_pct"] >= power]
    assert result["runs_per_arm"] == min(enough) > 2


def test_a_floor_saves_runs(tmp_path, capsys):
    noise_floor([arm("f", runs=11)]).save(tmp_path / "floor.json")
    assert plan(capsys, "--floor", str(tmp_path / "floor.json"), "--effect", "0.1")["runs_per_arm"] == 1
    assert plan(capsys, "--sd", "0.02", "--effect", "0.1")["runs_per_arm"] == 3


def test_a_margin_is_planned_on_the_noisier_last_tenth(tmp_path, capsys):
    reruns = [run(f"f{i}", SD * i * (1 + 4 * (STEPS >= 900))) for i in range(3)]
    noise_floor([reruns]).save(tmp_path / "floor.json")
    floor = "--floor", str(tmp_path / "floor.json")
    assert plan(capsys, *floor, "--margin", "0.1")["sd_pct"] == pytest.approx(0.1)
    assert plan(capsys, *floor, "--effect", "0.1")["sd_pct"] < 0.04


@pytest.mark.parametrize(
    "flags",
    [
        "--sd 0 --effect 1",
        "--sd nan --effect 1",
        "--sd 1 --effect 0",
        "--sd 1 --effect 0.0001",
        "--sd 1 --margin -1",
        "--sd 1 --effect 1 --power 0.8",
        "--sd 1 --effect 1 --gpu-hours -1",
    ],
)
def test_bad_numbers_are_refused(capsys, flags):
    assert main(["plan", *flags.split()]) == 2
    assert capsys.readouterr().err.startswith("error: ")
