"""`trainer=command`, on a training loop of a user's own."""

import shutil
import sys
from pathlib import Path

import pytest

from twinrun.cli import main

ONE_PAIR = "replicates=1"


def test_a_spoiled_learning_rate_is_worse_and_a_harmless_change_is_not(project, launch):
    spoiled = launch(*project, "+arm.args=[--lr,1]", "metric=[loss,validation_loss]")
    assert spoiled.status == 0, spoiled.stderr
    assert [comparison["verdict"] for comparison in spoiled.result["comparisons"]] == ["worse", "worse"]
    assert any(
        "Nothing checked that the arms start from" in warning for warning in spoiled.comparison["warnings"]
    )
    assert "starts again from its first step" in spoiled.stdout
    assert [row["step"] for row in spoiled.runs()[0].metrics()] == list(range(0, 61, 2))

    shutil.rmtree(spoiled.out / "experiments")
    harmless = launch(*project, "+arm.args=[--pieces,4]")
    assert "Reusing 3 finished runs" in harmless.stderr
    assert harmless.comparison["verdict"] in ("equivalent", "identical")


def test_a_run_is_trained_again_once_a_file_that_it_read_has_changed(project, launch):
    launch(*project, ONE_PAIR)
    assert "Reusing 2" in launch(*project, ONE_PAIR).stderr
    Path("text.txt").write_text("Another text. " * 50)
    again = launch(*project, ONE_PAIR)
    assert "text.txt has changed" in again.stderr and "Reusing" not in again.stderr


def test_arguments_stay_text_and_one_process_gets_no_rank(project, launch):
    hostile = "$(touch hacked); `touch hacked` ${HOME}"
    ran = launch(*project, ONE_PAIR, "+baseline.args=[--note,010]", f"+arm.args=[--note={hostile}]")
    assert ran.status == 0, ran.stderr
    first_lines = [run.log(1).read_text().partition("\n")[0] for run in ran.runs()]
    assert first_lines == ["note='010' rank=None", f"note={hostile!r} rank=None"]
    assert not list(Path.cwd().parent.rglob("hacked"))


def test_an_arm_can_have_its_own_code_and_ranks_and_log_to_a_file(project, launch, tmp_path):
    other = shutil.copytree(Path.cwd(), tmp_path / "other")
    (other / "train.py").write_text(Path("train.py").read_text().replace("default=20", "default=1"))
    logged = ("args=[--csv,{out}/loss.csv]", "trainer.log={out}/loss.csv")
    assert launch(*project, *logged, f"arm.code.path={other}").comparison["verdict"] == "worse"

    ranks = launch(*project, ONE_PAIR, "arm.world_size=2", out=tmp_path / "ranks")
    assert {"note='' rank=0", "note='' rank=1"} <= set(
        ranks.runs("candidate")[0].log(1).read_text().split("\n")
    )


def test_ranks_get_the_variables_that_torchrun_sets(project, launch):
    names = "RANK LOCAL_RANK GROUP_RANK ROLE_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE ROLE_NAME"
    shown = f"import os; print('got', *map(os.environ.get, {names.split()}))\n"
    Path("train.py").write_text(shown + Path("train.py").read_text())
    alone, two = (run.log(1).read_text() for run in launch(*project, ONE_PAIR, "arm.world_size=2").runs())
    assert "got" + " None" * 8 in alone and "got 1 1 0 1 2 2 1 default" in two


def test_a_sweep_over_arguments_shares_its_baseline(project, launch):
    swept = launch("-m", *project, "replicates=2", "+arm.args=[--lr,1],[--lr,2]")
    assert len(swept.result["comparisons"]) == 2 and len(swept.runs()) == 6


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("--fault,crash", "ZeroDivisionError"),
        ("--fault,quit", "it stopped at step 28 of 60"),
        ("--fault,mute", "no loss could be read"),
        ("--fault,hang", "it hung after step 28"),
        ("--depth,3", "unrecognized arguments: --depth 3"),
        ("--iters,80", "it trained past steps=60"),
    ],
)
def test_a_command_that_goes_wrong_is_named_with_its_log(project, launch, fault, reason):
    stall = ["cluster.stall_minutes=0.1"] * ("hang" in fault)
    ran = launch(*project, ONE_PAIR, f"+arm.args=[{fault}]", *stall)
    assert ran.status == 3 and reason in ran.stderr, ran.stderr
    assert f"Its log is {ran.runs('candidate')[0].log(1)}" in ran.stderr
    assert ran.runs("baseline")[0].manifest().state == "finished"


def test_a_run_that_failed_starts_again_and_what_it_saved_is_kept(project, launch, monkeypatch):
    saves = "Path(given.note).write_text('weights'), Path('here.pt').write_text('more'), "
    crash = f"({saves}1 / int(os.environ['DIVISOR']))"
    Path("train.py").write_text(Path("train.py").read_text().replace("1 / 0", crash))
    arms = (*project, ONE_PAIR, "+arm.args=[--fault,crash,--note,{out}/saved.pt]")
    monkeypatch.setenv("DIVISOR", "0")
    assert launch(*arms).status == 3
    monkeypatch.setenv("DIVISOR", "1")
    again = launch(*arms)
    assert again.status == 0 and "starts again from its first step" in again.stderr
    (run,) = again.runs("candidate")
    assert (run.path / "out-001/saved.pt").read_text() == "weights"
    assert [file.name for file in (run.path / "work-001").rglob("*") if not file.is_dir()] == ["here.pt"]


def test_a_nan_is_a_result(project, launch):
    assert launch(*project, "replicates=2", "+arm.args=[--fault,nan]").comparison["verdict"] == "diverged"


@pytest.mark.slow
def test_a_dry_run_shows_each_command_and_wandb_gets_the_runs(project, launch):
    shown = launch(*project, "+arm.args=[--lr,1]", "dry_run=true")
    assert f"{sys.executable} train.py --seed 1236 --iters 60 --lr 1" in shown.stdout
    assert not shown.out.exists()
    assert "W&B: offline" in launch(*project, ONE_PAIR, "wandb=offline").stdout


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.command=", "Give the command"),
        ("trainer.command=python train.py | tee log", "without a shell"),
        ("trainer.command=A=1 python train.py", "without a shell"),
        ("trainer.command=python train.py 'x", "cannot be split"),
        ("trainer.command=python train.py {sead}", "Nothing fills in {sead}"),
        ("trainer.command=python train.py --api-key=abcdefgh12345678", "holds a secret"),
        ("trainer.command=python train.py ; vary=seed", "no {seed}"),
        ("trainer.command=torchrun train.py ; device=cuda", "Leave torchrun out"),
        ("steps=null", "Add steps=N"),
        ("trainer.log=loss.csv", "must begin with {out}"),
        ("arm=tp2", "cannot act on Megatron's flags"),
        ("model=qkv6528", "cannot act on Megatron's flags"),
        ("arm.code=megatron-0.19.2", "cannot act on a Megatron release"),
        ("+arm.args=--lr", "must be a list"),
        ("metric=memory", "does not record metric=memory"),
    ],
)
def test_what_it_cannot_act_on_is_refused_before_any_run(project, launch, override, message):
    ran = launch(*project, *override.split(" ; "))
    assert ran.status == 2 and message in ran.stderr, ran.stderr
    assert not ran.out.exists()


def test_megatrons_commands_and_trainers_refuse_what_is_meant_for_a_command(project, launch, capsys):
    assert main(["audit", *project]) == main(["diff", *project]) == 2
    said = capsys.readouterr().err
    assert "This needs Megatron" in said and "has no diff" in said
    assert "need trainer=command" in launch(*project[1:], "+arm.args=[--lr,1]").stderr
    assert "`python` is no override" in launch("python", "train.py").stderr
    assert "take flags, not args" in launch("+arm.args=[--lr,1]").stderr
    assert "need trainer=command" in launch(project[1]).stderr
