"""Real torchtitan runs on the CPU, from the launch to the verdict."""

import dataclasses
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest

from twinrun.cli import main
from twinrun.formats.results import Result
from twinrun.frameworks.torchtitan.trainer import TorchtitanTrainer

pytestmark = pytest.mark.slow

TP2 = "+arm.args=[--parallelism.tensor_parallel_degree,2]"
FSDP2 = "+arm.args=[--parallelism.data_parallel_shard_degree,2,--training.local_batch_size,1]"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """An `out` in which the tests reuse the baseline's runs."""
    return tmp_path_factory.mktemp("titan")


def losses(run):
    return [row["loss"] for row in run.metrics()]


def result_of(launched, arm):
    assert launched.status == 0, launched.stderr
    stored = max(launched.out.glob(f"experiments/{arm}-*/result.json"), key=lambda file: file.stat().st_mtime)
    return Result.load(stored).comparisons[0]


def diff_of_recordings(launched, arm, capsys):
    recordings = [str(launched.runs(name)[0].recording) for name in ("baseline", arm)]
    return main(["diff", "--json", "--records", *recordings]), json.loads(capsys.readouterr().out)


def with_trouble(titan, shared, trouble, *more):
    override = f"+arm.args=[--config,troubled,--trouble,{trouble}]"
    return titan(override, f"arm.name={trouble}", "replicates=1", *more, out=shared)


def named_log(failed):
    assert failed.status == 3, failed.stderr
    return Path(re.search(r"Its log is (\S+)", failed.stderr)[1]).read_text()


def test_tp2_is_equivalent_to_one_rank_from_the_same_weights_and_data(titan, shared):
    launched = titan(TP2, "arm.name=tp2", "record=3", out=shared)
    comparison = result_of(launched, "tp2")
    assert comparison.verdict == "equivalent"
    assert not any("matched" in warning.lower() for warning in comparison.warnings)
    one, two = ([run.manifest().fingerprints for run in launched.runs(arm)] for arm in ("baseline", "tp2"))
    assert one == two and len({manifest["init"] for manifest in one}) == 3
    curve = losses(launched.runs("tp2")[0])
    assert all(loss == float(np.float32(loss)) != round(loss, 5) for loss in curve) and len(curve) == 12


def test_the_recordings_of_tp2_and_one_rank_show_no_finding(titan, shared, capsys):
    launched = titan(TP2, "arm.name=tp2", "record=3", "replicates=1", out=shared)
    status, diff = diff_of_recordings(launched, "tp2", capsys)
    assert (status, diff["stage"], diff["findings"]) == (0, None, [])


def test_fsdp2_reads_the_batches_of_one_rank_and_resumes_among_them(titan, shared, capsys):
    crashing = FSDP2.replace("]", ",--config,troubled,--trouble,crash]")
    arms = crashing, "arm.name=fsdp2", "record=3", "replicates=1"
    assert titan(*arms, out=shared).status == 3
    launched = titan(*arms, out=shared)
    assert not any("matched" in warning.lower() for warning in result_of(launched, "fsdp2").warnings)
    one, two = (launched.runs(arm)[0] for arm in ("baseline", "fsdp2"))
    assert one.manifest().fingerprints == two.manifest().fingerprints
    assert "Training starts at step 5" in two.log(2).read_text()
    assert losses(two) == pytest.approx(losses(one), rel=1e-3)
    assert diff_of_recordings(launched, "fsdp2", capsys)[0] == 0


def test_a_spoiled_learning_rate_is_worse(titan, shared):
    slow = "+arm.args=[--optimizer.param_groups.0.optimizer_kwargs.lr,1e-4]"
    assert result_of(titan(slow, "arm.name=slow", out=shared), "slow").verdict == "worse"


def test_a_crash_is_named_and_the_run_resumes_to_the_same_losses(titan, shared):
    failed = with_trouble(titan, shared, "crash")
    assert "the planted crash" in failed.stderr and "the planted crash" in named_log(failed)
    resumed = with_trouble(titan, shared, "crash")
    assert result_of(resumed, "crash").verdict == "identical"
    (run,) = resumed.runs("crash")
    assert "Training starts at step 5" in run.log(2).read_text()
    assert losses(run) == losses(resumed.runs("baseline")[0])


def test_ranks_save_and_stop_at_their_time_limit_and_then_go_on(titan, shared, monkeypatch):
    program = TorchtitanTrainer.program

    def out_of_time(self, run, folder, attempt, minutes):
        # Not forked, so this is the very command that a cluster gets.
        return dataclasses.replace(program(self, run, folder, attempt, 1e-6), forked=None)

    steady = titan("arm.name=tp2", TP2, "replicates=1", out=shared).runs("tp2")[0]
    limited = (
        TP2.replace("]", ",--checkpoint.interval,100]"),
        "arm.name=limited",
        "replicates=1",
        "record=1",
    )
    with monkeypatch.context() as patch:
        patch.setattr(TorchtitanTrainer, "program", out_of_time)
        assert "it stopped at step 1 of 12" in titan(*limited, out=shared).stderr
    (run,) = titan(*limited, out=shared).runs("limited")
    assert "Training starts at step 2" in run.log(2).read_text()
    assert losses(run) == losses(steady)


def test_a_silent_run_is_named_with_its_log(titan, shared):
    failed = with_trouble(titan, shared, "silent")
    assert "logged no loss" in failed.stderr and "Trainer is initialized" in named_log(failed)


def test_a_hung_run_is_named_with_its_log(titan, shared):
    failed = with_trouble(titan, shared, "hang", "cluster.stall_minutes=0.15")
    assert "it hung after step 5" in failed.stderr and "step:  5" in named_log(failed)


def test_a_nan_is_a_result(titan, shared):
    launched = with_trouble(titan, shared, "nan")
    (run,) = launched.runs("nan")
    assert run.manifest().state == "diverged"
    assert [math.isnan(loss) for loss in losses(run)] == [False] * 5 + [True]
    assert result_of(launched, "nan").verdict == "diverged"


def test_with_rounding_each_run_is_nudged_from_one_init_and_stops_at_steps(titan):
    launched = titan(
        "vary=rounding",
        "replicates=1",
        "steps=8",
        "record=2",
        "+args=[--training.mixed_precision_param,bfloat16]",
    )
    assert launched.status == 0, launched.stderr
    first, second = launched.runs()
    assert first.manifest().fingerprints == second.manifest().fingerprints
    assert losses(first) != losses(second) and losses(first) == pytest.approx(losses(second), rel=2e-3)
    assert len(losses(first)) == 8 and "total steps 12" in first.log(1).read_text()


def test_runs_pause_at_an_early_look_and_go_on_to_the_unbroken_losses(titan, tmp_path):
    arms = (
        "+arm.args=[--lr_scheduler.warmup_steps,1]",
        "arm.name=faster",
        "steps=10",
        "vary=rounding",
        # In fp32, some CPUs give the reruns equal losses at step 2, and a look needs noise to stop them.
        "+args=[--training.mixed_precision_param,bfloat16]",
    )
    stopped = titan(*arms, "replicates=2", "stop_early=true")
    assert result_of(stopped, "faster").stopped_early.step == 2
    assert {(run.manifest().state, run.last_step()) for run in stopped.runs()} == {("paused", 2)}
    continued = titan(*arms, "replicates=1").runs("faster")[0]
    assert "Training starts at step 3" in continued.log(2).read_text()
    unbroken = titan(*arms, "replicates=1", out=tmp_path / "unbroken")
    assert losses(continued) == losses(unbroken.runs("faster")[0])
