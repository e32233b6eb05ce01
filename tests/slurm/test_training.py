"""Experiments that run to their end on a real controller."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from private_slurm import ON_SLURM, PATIENCE_SECONDS, SMALL, curves

from twinrun.formats.store import ExperimentFolder
from twinrun.formats.stored_files import read_json
from twinrun.launch.slurm.records import Submission, Usage

pytestmark = pytest.mark.slurm

GATES = Path(__file__).parent / "gates"
ONE_GPU = ("cluster.gpus_per_node=1", "device=cpu")


def folder_of(launched):
    (path,) = launched.out.glob("experiments/*")
    return ExperimentFolder(path)


def job_ids(launched):
    return [job for tries in Submission.load(folder_of(launched)).runs.values() for job in tries.job_ids]


def test_two_nodes_give_the_local_losses_from_a_snapshot_in_a_hostile_folder(
    slurm, launch, twinrun, tmp_path
):
    text = tmp_path / "text.txt"
    text.write_text("It was the best of times, it was the worst of times. " * 50)
    arms = (*SMALL, "arm=gtp2", "ranks=real", "steps=6", f"data.path={text}")
    local = launch(*arms, out=tmp_path / "local")

    out = tmp_path / 'it\'s "out" #1 $(touch hacked) `touch hacked`'
    submitted = launch(*arms, *ON_SLURM, *ONE_GPU, "arm.name='a $(touch hacked); b'", out=out)
    assert submitted.status == 0, submitted.stderr
    assert not folder_of(submitted).result.exists()
    text.write_text("Another text, while the jobs are queued.")
    slurm.drain()

    assert curves(submitted) == curves(local)
    assert [len(curve) for curve in curves(local).values()] == [6, 6]
    assert submitted.comparison["delta_pct"] == local.comparison["delta_pct"]
    assert {slurm.job(job)["NodeList"] for job in job_ids(submitted)} == {"n[1-2]"}
    assert (folder_of(submitted).path / "report.html").is_file()
    assert not list(tmp_path.rglob("hacked"))

    usages = [usage for run in submitted.runs() for usage in Usage.of(run)]
    for usage in usages:
        minutes, seconds = map(int, slurm.job(usage.job_id)["RunTime"].split(":")[1:])
        assert usage.gpus == 2
        assert (60 * minutes + seconds) / 2 < usage.seconds <= 60 * minutes + seconds + 1
    used = re.search(r"Runs: 2 finished\. GPU-hours used: ([\d.]+)\.", twinrun("status", out))
    assert float(used[1]) == pytest.approx(sum(2 * usage.seconds for usage in usages) / 3600, rel=0.01)


def test_a_sweep_trains_each_shared_baseline_once_within_its_nodes(slurm, project, launch):
    sweep = ("-m", "+args=[--lr,10],[--lr,20]", "+arm.args=[--pieces,2],[--pieces,4]", "replicates=1")
    launched = launch(*project, *sweep, *ON_SLURM, "budget.max_nodes=2", "wait=true")
    assert launched.status == 0, launched.stderr

    assert len(launched.result["comparisons"]) == 4
    assert len(launched.runs("baseline")) == 2
    assert [run.attempts() for run in launched.runs()] == [[1]] * 6
    jobs = [slurm.job(job) for job in job_ids(launched)]
    assert len(jobs) == 6
    at_once = [
        sum(other["StartTime"] <= job["StartTime"] < other["EndTime"] for other in jobs) for job in jobs
    ]
    assert max(at_once) == 2


def test_a_nan_is_a_result_and_is_not_requeued(slurm, project, launch):
    launched = launch(*project, "+arm.args=[--fault,nan]", "replicates=1", *ON_SLURM)
    assert launched.status == 0, launched.stderr
    slurm.drain()

    assert [(run.manifest().state, run.attempts()) for run in launched.runs()] == [
        ("finished", [1]),
        ("diverged", [1]),
    ]
    assert [slurm.job(job)["Restarts"] for job in job_ids(launched)] == ["0", "0"]
    assert launched.comparison["verdict"] == "diverged"


def test_a_bad_config_ends_at_its_smoke_run_and_is_not_requeued(
    slurm, launch, twinrun, tmp_path, monkeypatch
):
    monkeypatch.setenv("GATES", str(tmp_path))
    # Only an environment that really reaches the ranks can make them fail.
    broken = (f"+arm.env.PYTHONPATH={GATES}", "+arm.env.REFUSE_WITH='no $(such) \"kernel\"'")
    launched = launch(*SMALL, "arm=gtp2", *broken, *ON_SLURM, "cluster.smoke_steps=2", "wait=true")

    assert launched.status == 2
    assert 'Arm gtp2 failed its smoke run: ValueError: no $(such) "kernel"' in launched.stderr
    assert launched.runs() == []
    assert [slurm.job(job)["Restarts"] for job in job_ids(launched)] == ["0", "0"]
    status = twinrun("status", launched.out)
    assert re.search(r"tp1-smoke +\S+ +finished +2/2 ", status)
    assert re.search(r"gtp2-smoke \(\S+\), failed: ValueError: no", status)


def test_a_failing_setup_line_is_named_and_nothing_trains(slurm, launch):
    only_for_runs = "cluster.setup=['[[ $SLURM_JOB_NAME == analysis* ]] || module_that_is_missing']"
    launched = launch(*SMALL, "arm=gtp2", "steps=4", *ON_SLURM, only_for_runs, "wait=true")

    assert launched.status == 3
    assert "module_that_is_missing: command not found" in launched.stderr
    assert [run.attempts() for run in launched.runs()] == [[], []]


def test_runs_are_added_unattended_until_the_budget_stops_them(slurm, launch, tmp_path):
    never_clear = ("arm=tp1", *SMALL[1:3], "steps=8", "replicates=2", "max_replicates=3", "margin=1e-9")
    local = launch(*never_clear, out=tmp_path / "local")
    assert len(local.runs()) == 6

    def with_three_runs_done(name, *budget):
        for run in [*local.runs("tp1")[:2], local.runs("tp1-again")[0]]:
            shutil.copytree(run.path, tmp_path / name / "runs" / run.path.name)
        return launch(*never_clear, *ON_SLURM, *ONE_GPU, *budget, out=tmp_path / name)

    # Enough for the steps of one run, and not for its start as well.
    seconds = 12 * max(row["step_seconds"] for run in local.runs() for row in run.metrics()[1:])
    poor = with_three_runs_done("poor", f"budget.gpu_hours={seconds / 3600:.9f}")
    rich = with_three_runs_done("rich", "budget.gpu_hours=1")
    assert (poor.status, rich.status) == (0, 0), poor.stderr
    slurm.drain()

    assert curves(rich) == curves(local)
    assert rich.comparison["ci_pct"] == local.comparison["ci_pct"]
    assert not any("budget" in warning for warning in rich.comparison["warnings"])
    assert len(poor.runs()) == 4
    assert poor.comparison["verdict"] == "inconclusive"
    assert any(
        "No more runs were added: budget.gpu_hours" in warning for warning in poor.comparison["warnings"]
    )
    assert poor.result.keys() == rich.result.keys()
    assert poor.comparison.keys() == rich.comparison.keys()


def test_a_launch_from_a_step_of_an_allocation_trains_in_it(slurm, project):
    arms = (*project, "+arm.args=[--pieces,2]", "replicates=1")
    launch = [sys.executable, "-m", "twinrun", "launch", *arms, "cluster=slurm"]
    in_its_job = [
        "sh",
        "-c",
        'exec "$@" cluster.job_id=$SLURM_JOB_ID',
        "sh",
        *launch,
        "cluster.smoke_steps=2",
    ]
    # The outer step holds all of its node, and has task settings that would not fit the runs.
    shell = ["srun", "--nodes=1", "--ntasks=1", "--cpus-per-task=4", *in_its_job]
    done = subprocess.run(
        ["salloc", "--nodes=2", "--exclusive", *shell],
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )
    assert done.returncode == 0, done.stderr

    (result,) = Path().glob("outputs/experiments/*/result.json")
    assert read_json(result)["comparisons"][0]["delta_pct"] is not None
    usages = [read_json(path) for path in Path().glob("outputs/*/*/attempt-*.usage.json")]
    assert [usage["job_id"] for usage in usages] == re.findall(
        r"Granted job allocation (\d+)", done.stderr
    ) * 4
    assert not list(result.parent.rglob("*_submission.sh"))


def test_any_command_gets_its_verdicts_on_slurm(slurm, project, launch, twinrun):
    spoiled = launch(*project, "cluster=slurm", "+arm.args=[--lr,1]", "--require", "no-regression")
    assert (spoiled.status, spoiled.comparison["verdict"]) == (1, "worse"), spoiled.stderr

    words = *project, "cluster=slurm", "+arm.args=[--pieces,4]", f"out={spoiled.out}"
    harmless = json.loads(twinrun("check", *words, "--json"))
    assert (harmless["passed"], harmless["training"]["steps_trained"]) == (True, 60)


def test_each_early_look_is_a_phase_and_a_pause_is_no_restart(slurm, launch, twinrun):
    # The first step's learning rate is 0, so the first look cannot see the other one.
    arms = (*SMALL[1:-1], "arm=tp1", "+arm.flags.lr=3e-2", "replicates=2", "steps=20")
    # Locally first, which leaves one run for SLURM.
    shutil.rmtree(launch(*arms, "stop_early=true").runs()[-1].path)
    launched = launch(*arms, *ON_SLURM, "stop_early=true", "cluster.max_restarts=0", "wait=true")
    assert launched.status == 0, launched.stderr
    assert launched.comparison["stopped_early"]["step"] == 4
    assert [(run.last_step(), run.attempts()) for run in launched.runs()] == [(4, [1, 2])] * 4
    assert len({usage.job_id for usage in Usage.of(launched.runs()[-1])}) == 2
    status = twinrun("status", launched.out)
    assert "Runs: 4 paused." in status and "by step 4 of 20" in status
