"""A launch keeps validation loss and peak memory, and can be judged on them."""

import pytest

import twinrun
from twinrun.configs.compose import compose
from twinrun.formats.store import RunFolder
from twinrun.frameworks.megatron.arms.pairs import first_runs
from twinrun.frameworks.megatron.attempts.transcript import Transcript
from twinrun.launch.runs import folders

SCRIPTED = ("trainer=megatron", "+flags.tokenizer-type=NullTokenizer", "+flags.vocab-size=256")
MEMORY = (
    "[Rank {}] (after 1 iterations) memory (MB) | allocated: 10.00 | max allocated: {} | reserved: 1.00\n"
)


def step_line(step):
    return (
        f" iteration {step}/ 100 | consumed samples: {64 * step} | elapsed time per iteration (ms): 500.0 | "
        "lm loss: 2.0E+00 | grad norm: 1.0 |\n"
    )


def evaluation_line(step, suffix=""):
    return f" validation loss at iteration {step}{suffix} | lm loss value: {step}.5E+00 | \n"


@pytest.mark.parametrize("restarts", [False, True], ids=["one supervisor", "a new one for each line"])
def test_evaluations_and_the_peak_memory_join_their_steps(tmp_path, restarts):
    run, _ = first_runs(compose([*SCRIPTED, "arm=tp1", "+flags.mock-data=true", "steps=6"]).shared)
    folders.create(run, stored := RunFolder(tmp_path), {}, "2026-01-01T00:00:00")
    attempt = stored.begin_attempt()
    lines = [step_line(1), MEMORY.format(0, 70.5), MEMORY.format(1, 90.25), *map(step_line, (2, 3))]
    lines += [evaluation_line(3), *map(step_line, (4, 5, 6)), evaluation_line(6)]
    transcript = Transcript(run, stored, attempt)
    for line in [*lines, evaluation_line(5, " on validation set")]:
        with stored.log(attempt).open("a") as log:
            log.write(line)
        (Transcript(run, stored, attempt) if restarts else transcript).catch_up(is_over=False)

    assert [row["step"] for row in stored.metrics()] == [1, 2, 3, 4, 5, 6]
    validation, memory, throughput = (
        twinrun.read(tmp_path, metric)[0] for metric in ("validation_loss", "memory", "throughput")
    )
    assert (validation.steps.tolist(), validation.values.tolist()) == ([3, 6], [3.5, 6.5])
    assert (memory.values[-1], throughput.values[-1]) == (90.25, 64 * 8 / 0.5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["metric=accuracy"], "metric must be one of"),
        (["metric=[loss,memory]"], "needs device=cuda"),
        (["metric=validation_loss"], "needs trainer=megatron"),
        (["metric=validation_loss", *SCRIPTED, "+flags.mock-data=true"], "an evaluation at the last step"),
    ],
)
def test_a_metric_that_would_not_be_measured_is_refused_before_training(launch, overrides, message):
    ran = launch("arm=tp1", *overrides)
    assert (ran.status, ran.out.exists()) == (2, False)
    assert message in ran.stderr


@pytest.mark.slow
def test_a_launch_gives_a_verdict_for_each_metric(launch):
    slower = ("arm=tp1", "+arm.flags.lr=1e-3", "shrink=true", "vary=rounding", "steps=20", "replicates=2")
    ran = launch(*slower, "metric=[validation_loss,loss]")
    assert ran.status == 0, ran.stderr
    judged = [(comparison["metric"], comparison["verdict"]) for comparison in ran.result["comparisons"]]
    assert judged == [("validation_loss", "worse"), ("lm loss", "worse")]
