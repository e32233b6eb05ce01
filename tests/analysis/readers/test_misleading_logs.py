"""Logs that would pass for something else, each beside a sound twin."""

import json
import math

import numpy as np
import pytest
from sample_logs import falling, megatron_line, megatron_log, scalar, titan_line, warned, write, write_events

from twinrun.analysis.readers import read
from twinrun.analysis.readers.runs import segments
from twinrun.cli import main
from twinrun.errors import InputError


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read_text(folder, text, metric=None, name="train.log"):
    [run] = read(write(folder, text, name), metric)
    return run


def gate(folder, baselines, candidates):
    arms = [
        [str(write(folder, text, f"{arm}{number}.log")) for number, text in enumerate(texts)]
        for arm, texts in (("a", baselines), ("b", candidates))
    ]
    return main(["compare", "-a", *arms[0], "-b", *arms[1], "--require", "equivalent"])


WRITERS = {
    "Megatron": lambda step, loss: megatron_line(step, loss).replace("    1000 |", "      40 |"),
    "torchtitan": titan_line,
    "printed": lambda step, loss: f"step {step} loss {loss:.5f}\n",
    "JSON lines": lambda step, loss: jsonl([{"step": step, "loss": loss}]),
}


def job(style, steps, offset=0.0):
    return "".join(WRITERS[style](step, falling(step) + offset) for step in steps)


@pytest.mark.parametrize("style", WRITERS)
@pytest.mark.parametrize(("first", "offset"), [(1, 0.0), (1, 1e-4), (21, 1e-4)])
def test_a_job_that_died_is_not_judged_on_an_older_jobs_steps(tmp_path, style, first, offset):
    older = job(style, range(1, 41))
    died = read(write(tmp_path, older + job(style, range(first, 26), offset)))[-1]
    assert died.steps.tolist() == list(range(1, 26)) and not died.ended_on_purpose
    sound = read(write(tmp_path, older + job(style, range(first, 41), offset)))[-1]
    assert sound.steps.tolist() == list(range(1, 41))


@pytest.mark.parametrize(("first", "last", "passes"), [(21, 40, True), (21, 25, False), (1, 25, False)])
def test_no_gate_passes_on_an_older_jobs_steps(tmp_path, first, last, passes):
    offsets = [1e-4, 2e-4, 4e-4]
    older = [job("Megatron", range(1, 41), offset + 3e-5) for offset in offsets]
    newer = [job("Megatron", range(first, last + 1), offset + 5e-5) for offset in offsets]
    baselines = [job("Megatron", range(1, 41), offset) for offset in offsets]
    assert (gate(tmp_path, baselines, map(str.__add__, older, newer)) == 0) == passes


def test_a_job_that_died_before_validating_has_no_validation_loss(tmp_path):
    older = "".join(f"step {step} loss {falling(step)}\nstep {step} val_loss 3.5\n" for step in (10, 20, 30))
    run = read_text(tmp_path, older + "step 20 loss 4.5\n", "val_loss")
    assert (run.steps.tolist(), run.planned_steps) == ([10, 20], 30) and warned(run, "step 30 is left out")
    with pytest.raises(InputError, match="#2 has no value of 'val_loss'"):
        read(write(tmp_path, older + "step 10 loss 6.5\n"), "val_loss")


def test_a_segment_that_died_is_not_completed_by_an_older_one(tmp_path):
    older = read_text(tmp_path, megatron_log(range(1, 41)), name="1.log")
    for last in (25, 40):
        [run] = segments.stitch([older, read_text(tmp_path, megatron_log(range(21, last + 1)), name="2.log")])
        assert run.steps[-1] == last


def test_an_event_file_of_a_job_that_died(tmp_path):
    for name, steps in (("1", range(1, 41)), ("2", range(21, 26))):
        write_events(
            tmp_path / f"events.out.tfevents.{name}", [(s, scalar("loss", falling(s))) for s in steps]
        )
    assert read(tmp_path)[0].steps[-1] == 25


@pytest.mark.parametrize("style", WRITERS)
def test_runs_that_share_a_file_are_not_spliced(tmp_path, capsys, style):
    path = write(tmp_path, f"run A\n{job(style, range(1, 41))}run B\n{job(style, range(1, 39), 0.5)}")
    first, second = read(path)
    assert (first.name, first.steps.size, second.name, second.steps.size) == (
        "train.log#1",
        40,
        "train.log#2",
        38,
    )
    assert (second.values - first.values[:38]).tolist() == pytest.approx([0.5] * 38)
    assert read(f"{path}#2")[0].values.tolist() == second.values.tolist()
    assert main(["compare", "-a", f"{path}#1", "-b", f"{path}#2"]) == 0
    assert main(["compare", "-a", str(path), "-b", str(write(tmp_path, job(style, range(1, 41)), "b"))]) == 2
    assert "holds 2 runs" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"no run '3'\. Its runs are '1', '2'"):
        read(f"{path}#3")


def test_each_run_of_a_file_has_its_own_plan_end_and_arguments(tmp_path):
    first = megatron_log(range(1, 11), lr=0.1) + "[exiting program at iteration 10] datetime: now\n"
    second = megatron_log(range(1, 31), 0.5, lr=0.2).replace("    1000 |", "     500 |")
    facts = [
        (run.planned_steps, run.ended_on_purpose, run.settings["lr"])
        for run in read(write(tmp_path, first + second))
    ]
    assert facts == [(1000, True, "0.1"), (500, False, "0.2")]


@pytest.mark.parametrize("earlier", [range(1, 6), range(21, 41)], ids=["false start", "wrong order"])
def test_attempts_of_one_run_stay_one_run(tmp_path, earlier):
    later = range(1, 41 if earlier[0] == 1 else 21)
    assert read_text(tmp_path, megatron_log(earlier, 0.01) + megatron_log(later)).steps.size == 40


def test_a_table_whose_steps_start_again_with_each_epoch(tmp_path):
    run = read_text(tmp_path, "epoch,step,loss\n0,1,5.5\n0,2,4.5\n1,1,3.5\n1,2,2.5\n")
    assert (run.steps.tolist(), run.values.tolist()) == ([1, 2, 3, 4], [5.5, 4.5, 3.5, 2.5])


@pytest.mark.parametrize(
    ("logged", "guard"),
    [
        ({"learning/grad_norm": 2.5}, "grad_norm"),
        ({"optim": {"total_grad_norm": 2.5}}, "grad_norm"),
        ({"grad": {"norm": {"total": 2.5}}}, "grad_norm"),
        ({"l2_norm/grad/global": 2.5, "l2_norm/grad/layers.0": 9}, "grad_norm"),
        ({"grad_norm": 1.0, "learning/raw_grad_norm": 2.5}, "grad_norm"),
        ({"learning/param_norm": 2.5}, "param_norm"),
        ({"max_grad_norm": 2.5, "clip_grad_norm": 2.5, "layer_3/grad_norm": 2.5}, None),
    ],
)
def test_guards_are_found_under_any_prefix(tmp_path, logged, guard):
    run = read_text(
        tmp_path, jsonl({"step": step, "learning/loss": falling(step), **logged} for step in (1, 2))
    )
    assert {name: norms.tolist() for name, norms in run.guards.items()} == (
        {guard: [2.5] * 2} if guard else {}
    )


def test_the_norms_of_two_networks_are_both_guards(tmp_path):
    run = read_text(tmp_path, "step,loss,actor/grad_norm,critic/grad_norm\n1,3.5,1,2\n")
    assert list(run.guards) == ["actor/grad_norm", "critic/grad_norm"]


@pytest.mark.parametrize(("factor", "status"), [(1, 0), (8, 1)])
def test_a_guard_under_a_prefix_decides_the_gate(tmp_path, factor, status):
    def arm(norm, shift):
        return [
            jsonl(
                {
                    "step": step,
                    "loss": falling(step) + 4e-4 * (n + shift),
                    "learning/grad_norm": norm + n / 100,
                }
                for step in range(1, 41)
            )
            for n in range(3)
        ]

    assert gate(tmp_path, arm(1, 0), arm(factor, 0.3)) == status


TRAINER_SHAPES = {
    "state": lambda rows: json.dumps({"log_history": rows}),
    "console": lambda rows: "".join(f"{ {k: v for k, v in row.items() if k != 'step'} }\n" for row in rows),
    "JSON lines": jsonl,
}


@pytest.mark.parametrize("shape", TRAINER_SHAPES)
@pytest.mark.parametrize(
    ("losses", "nans"),
    [
        ([3.5, 2.5, 0.0], 1),
        ([3.5, 0.0, 0.0], 2),
        ([0.0] * 3, 3),
        ([3.5, 0.0002, 0.0], 0),
        ([0.5, 0.0, -0.5], 0),
    ],
)
def test_hugging_face_logs_a_nan_as_zero(tmp_path, shape, losses, nans):
    rows = [
        {"loss": loss, "learning_rate": 0.1, "epoch": at / 10, "step": at}
        for at, loss in enumerate(losses, 1)
    ]
    run = read_text(tmp_path, TRAINER_SHAPES[shape](rows))
    assert np.isnan(run.values).sum() == nans and warned(run, "exactly 0") == bool(nans)


@pytest.mark.parametrize(("rows", "nans"), [("2,0,1\n", 0), ("2,0,nan\n", 1), ("2,0,1\n3,0,1\n", 2)])
def test_a_zero_in_a_plain_table_needs_a_second_sign(tmp_path, rows, nans):
    assert np.isnan(read_text(tmp_path, "step,loss,grad_norm\n1,3.5,1\n" + rows).values).sum() == nans


@pytest.mark.parametrize("line", [megatron_line, titan_line])
@pytest.mark.parametrize(("norm", "broken_from"), [(math.inf, 2), (math.nan, 2), (1.5, None)])
def test_a_non_finite_gradient_is_not_blamed_on_the_loss(tmp_path, capsys, line, norm, broken_from):
    text = line(1, 9.5) + line(2, 8.5, grad_norm=norm)
    run = read_text(tmp_path, text)
    assert (run.values.tolist(), run.non_finite_gradient) == ([9.5, 8.5], broken_from)
    sound = write(tmp_path, line(1, 9.25) + line(2, 8.25), "sound.log")
    main(["compare", "-a", str(sound), "-b", str(tmp_path / "train.log"), "--json"])
    assert (json.loads(capsys.readouterr().out)["comparisons"][0]["verdict"] == "diverged") == bool(
        broken_from
    )
    restarted = read_text(
        tmp_path, line(1, 9.5) + line(2, 9.0) + line(3, 8.5, grad_norm=norm) + line(2, 9.0) + line(3, 8.5)
    )
    assert (restarted.non_finite_gradient, restarted.replayed_non_finite) == (
        None,
        (3,) if broken_from else (),
    )


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("step,loss,tokens,total_tokens,samples\n1,3.5,10,40,1\n2,2.5,20,80,2\n", [40, 80]),
        ("step,loss,tokens,total_tokens\n1,3.5,10,999\n2,2.5,20,999\n", [10, 20]),
    ],
    ids=["litgpt counts one device", "the total is the plan"],
)
def test_the_axis_is_the_tokens_of_all_devices(tmp_path, text, tokens):
    run = read_text(tmp_path, text)
    assert (run.tokens.tolist(), run.samples) == (tokens, None)


@pytest.mark.parametrize("column", ["phase", "split", "record_type"])
@pytest.mark.parametrize(("phase", "training"), [("val", [5, 4]), ("Eval", [5, 4]), ("decay", [5, 4, 4.5])])
def test_validation_records_are_not_the_training_curve(tmp_path, column, phase, training):
    rows = [(1, "train", 5), (2, "train", 4), (3, phase, 4.5)]
    table = f"step,{column},loss\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)
    for text in (table, jsonl(dict(zip(("step", column, "loss"), row, strict=True)) for row in rows)):
        assert read_text(tmp_path, text).values.tolist() == training
        if phase != "decay":
            assert read_text(tmp_path, text, "validation_loss").values.tolist() == [4.5]


@pytest.mark.parametrize(("last", "runs"), [("Total,6,12", 2), ("Grand total,,12", 2), ("c,1,3.5", 3)])
def test_a_total_row_is_no_run(tmp_path, last, runs):
    table = "run,step,loss\na,1,3.5\na,2,2.5\nb,1,3.25\nb,2,2.75\n"
    found = read(write(tmp_path, table + last + "\n"))
    assert len(found) == runs and warned(found[0], "Line 6 is left out") == (runs == 2)
    with pytest.raises(InputError, match="line 6: the rows of 'mean' look like a summary"):
        read(write(tmp_path, table + "mean,1,3.375\nmean,2,2.625\n"))
