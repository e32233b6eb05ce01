"""Notebooks, pasted tables and lists, and MLflow's database."""

import contextlib
import json
import sqlite3
import sys
import tracemalloc

import numpy as np
import pytest
from sample_logs import warned, write

from twinrun.analysis.readers import read
from twinrun.cli import main
from twinrun.errors import InputError

STEPS, LOSSES = [10, 20, 30], [7.9134, 7.2218, 6.8407]
ROWS = [
    ("Step", "Training Loss", "Validation Loss"),
    (5, "No log", 8.0),
    (10, 7.9134, 8.1),
    (20, 7.2218, 7.3),
    (30, 6.8407, 6.9),
]
HTML = "<div><progress value='30' max='40'></progress> [30/40 00:10]</div><table>{}</table><p>".format(
    "".join("<tr>" + "".join(f"\n<td>{cell}</td>" for cell in row) + "</tr>" for row in ROWS)
)


def curves(path, metric=None):
    return [(run.steps.tolist(), run.values.tolist()) for run in read(path, metric)]


def table(separator, rows=ROWS):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def stream(*texts):
    return {"output_type": "stream", "name": "stdout", "text": list(texts)}


def notebook(folder, *outputs):
    cells = [{"cell_type": "markdown", "source": ["step 1 loss 9.5\n", "step 2 loss 8.5\n"]}]
    cells += [{"cell_type": "code", "source": ["loss = 0.0"], "outputs": output} for output in outputs]
    return write(folder, json.dumps({"cells": cells, "metadata": {}, "nbformat": 4}, indent=1), "train.ipynb")


DISPLAYED = {"output_type": "display_data", "data": {"text/html": [HTML], "text/plain": ["<HTML object>"]}}
PRINTED = [stream("step 1 loss 3.5\n", "step 2 lo"), stream("ss 2.5\n")]


@pytest.mark.parametrize(
    "text",
    [
        HTML,
        " [30/40 00:10, Epoch 0/1]\n" + table("\t") + "TrainOutput(global_step=30, training_loss=7.3)\n",
        table(" "),
        table("    "),
        table(" \u2502 ", [("", *row, "") for row in ROWS]),
        table(",", ROWS[:3]) + "Saving a checkpoint\n" + table(",", ROWS[3:]),
        table(",") + "\nLR,Score\nlow,0.5\nhigh,0.75\n",
        "Epoch|Accuracy\n1|0.5\n2|0.75\n\n" + table("|") + "\n|Rank|Score|Time|\n|-|-|-|\n|1|0.5|9|\n",
    ],
    ids=["HTML", "copied", "spaces", "aligned", "box", "remark", "then another", "among others"],
)
def test_a_trainers_table(tmp_path, text):
    path = write(tmp_path, text)
    assert curves(path) == [(STEPS, LOSSES)]
    assert curves(path, "validation_loss") == [([5, *STEPS], [8.0, 8.1, 7.3, 6.9])]


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("\nresumed,at noon\n40,6.5,6.6\n", "line 8 looks like a row of the table"),
        ("40;6.5;6.6\n", "line 6: '40;6.5;6.6' in column 'step' is not a number"),
        ("".join(f"loss: 6.{at}\n" for at in range(9)), "a table and lines with losses"),
    ],
)
def test_losses_after_a_table_are_not_dropped(tmp_path, ending, cause):
    with pytest.raises(InputError, match=cause):
        read(write(tmp_path, table(",") + ending))


def test_a_loss_that_a_trainers_table_shows_again_is_no_new_point(tmp_path):
    again = [(35, 6.8407, 6.8)]
    assert curves(write(tmp_path, table("\t", ROWS + again))) == [(STEPS, LOSSES)]
    assert curves(write(tmp_path, table("\t", ROWS[:1] + ROWS[2:] + again)))[0][0] == [*STEPS, 35]


def test_two_tables_of_losses_are_two_runs(tmp_path):
    path = write(tmp_path, table(",") + "\nepoch;loss\n1;3.5\n2;2.5\n")
    assert curves(path) == [(STEPS, LOSSES), ([1, 2], [3.5, 2.5])]
    assert [run.axis for run in read(path)] == ["step", "epoch"]


def test_batches_nest_in_a_tables_epochs(tmp_path):
    rows = "1,1,5.5\n1,2,4.5\n2,1,3.5\n2,2,2.5\n"
    assert curves(write(tmp_path, "epoch,batch,loss\n" + rows)) == [([1, 2, 3, 4], [5.5, 4.5, 3.5, 2.5])]
    grouped = "epoch;batch;loss\n1;500;5,5\n1;1.000;4,5\n2;500;3,5\n2;1.000;2,5\n"
    assert curves(write(tmp_path, grouped)) == [([500, 1000, 1500, 2000], [5.5, 4.5, 3.5, 2.5])]
    with pytest.raises(InputError, match="several values of 'loss' in most epochs"):
        read(write(tmp_path, "epoch,model,loss\n" + rows))


def test_a_notebook_gives_its_training_and_nothing_else(tmp_path):
    others = [[stream("Test loss: 0.5\n")], [stream("1.5\n2.5\n3.5\n")], [stream("step 30 loss 6.5\n")], []]
    others += [[stream('{\n "loss": 1.5\n}\n{\n}\n')], [stream('{"id": 1}\n{"id": 2}\n[done]\n{"id": 3}\n')]]
    [run] = read(notebook(tmp_path, others[0], [stream("warming up\n"), DISPLAYED], *others[1:]))
    assert (run.steps.tolist(), run.values.tolist(), run.planned_steps, run.crashed) == (
        STEPS,
        LOSSES,
        40,
        False,
    )
    with pytest.raises(InputError, match="no output or table with a curve"):
        read(notebook(tmp_path, [stream("hello\n")], [stream("73508 8028\n")], others[1]))


@pytest.mark.parametrize("outputs", [[DISPLAYED], PRINTED], ids=["table", "lines"])
def test_only_an_error_in_the_training_cell_is_a_crash(tmp_path, outputs):
    error = {"output_type": "error", "ename": "RuntimeError", "traceback": ["RuntimeError: out of memory"]}
    assert read(notebook(tmp_path, [*outputs, error]))[0].crashed
    assert not read(notebook(tmp_path, outputs, [error]))[0].crashed


def test_each_training_cell_is_a_run_whatever_the_metric(tmp_path, capsys):
    path = notebook(tmp_path, PRINTED, [DISPLAYED])
    assert curves(path) == [([1, 2], [3.5, 2.5]), (STEPS, LOSSES)]
    assert curves(f"{path}#2", "validation_loss")[0][1] == [8.0, 8.1, 7.3, 6.9]
    assert main(["compare", "-a", str(path), "-b", f"{path}#1"]) == 2
    assert main(["read", str(path)]) == 0
    shown = capsys.readouterr()
    assert "holds 2 runs" in shown.err and "table, in cell 3" in shown.out
    with pytest.raises(InputError, match=r"In cell 3 of .*decimal comma"):
        read(notebook(tmp_path, [DISPLAYED], [stream("step 1 loss 3,5\n")]))


@pytest.mark.parametrize(
    "text",
    [
        "7.9134\n7.2218\n6.8407\n",
        "7,9134\r\n7,2218\r\n6,8407",
        "[7.9134, 7.2218, 6.8407]",
        "7.9134 7.2218 6.8407\n",
        "losses = [np.float64(7.9134),\n np.float64(7.2218), np.float64(6.8407)]\n",
        "```\ntensor([7.9134, 7.2218, 6.8407], device='cuda:0')\n```\n",
        "Loss\n7.9134\n\n7.2218\n6.8407\n",
    ],
)
def test_a_list_of_numbers(tmp_path, text):
    [run] = read(write(tmp_path, text))
    assert (run.steps.tolist(), run.values.tolist()) == ([1, 2, 3], LOSSES) and warned(run, "numbered from 1")


def test_named_lists_are_runs_unless_their_names_are_those_of_metrics(tmp_path):
    runs = read(write(tmp_path, f"before: {LOSSES}, \n\nafter = [7.9,\n 7.3, 6.9]\nlr = [0.1, 0.2, 0.3]\n"))
    assert [(run.name.rpartition("#")[2], run.values.tolist()) for run in runs] == [
        ("before", LOSSES),
        ("after", [7.9, 7.3, 6.9]),
    ]
    metrics = write(tmp_path, f"val_losses = [8.1, 7.5, 7.1]\ntrain_losses = {LOSSES}\n")
    assert [run.values.tolist() for run in read(metrics)] == [LOSSES]
    assert [run.values.tolist() for run in read(metrics, "validation_loss")] == [[8.1, 7.5, 7.1]]


@pytest.mark.parametrize(
    ("first", "second", "runs"),
    [
        ("loss", "new", 2),
        ("loss", "loss_new", 2),
        ("old_loss", "patched", 2),
        ("loss", "grad_norm", 1),
        ("baseline", "grad_norm", 1),
        ("loss", "aux_loss", 1),
        ("loss", "epoch", 1),
        ("baseline", "val_loss", 1),
    ],
)
def test_only_the_list_of_a_known_other_metric_is_left_out(tmp_path, first, second, runs):
    others = [7.9, 7.3, 6.9]
    found = read(write(tmp_path, f"{first} = {LOSSES}\n{second} = {others}\n"))
    assert [run.values.tolist() for run in found] == [LOSSES, others][:runs]
    assert {run.metric for run in found} == {"loss"}


def test_lists_of_one_file_are_compared_by_name_and_are_no_replicates(tmp_path, capsys):
    both = write(tmp_path, f"loss = {LOSSES}\nloss_new = [7.9, 8.3, 8.9]\n", "both.txt")
    other = write(tmp_path, "[7.8, 7.1, 6.7]", "other.txt")
    assert main(["compare", "-a", str(other), "-b", str(both)]) == 2
    assert "holds 2 runs" in capsys.readouterr().err
    assert main(["compare", "-a", f"{both}#loss", "-b", f"{both}#loss_new"]) == 0
    assert "8.9 loss_new" in capsys.readouterr().out
    with pytest.raises(InputError, match="accuracy"):
        read(both, "accuracy")


@pytest.mark.parametrize(
    "text",
    [
        "a = [7.9, 7.2, 6.8]\na = [7.9, 7.3, 6.9]\n",
        "a = [7.9, 7.2, 6.8]\nb = [7.9, oops]\n",
        "17\n18\n19\n",
        "accuracy\n0.5\n0.6\n0.7\n",
        "1.5 7.9\n2.5 7.2\n3.5 6.8\n",
        "7.9\n7.2\n6.8\noops\n",
    ],
)
def test_other_numbers_are_no_list_of_losses(tmp_path, text):
    with pytest.raises(InputError):
        read(write(tmp_path, text))


@pytest.fixture
def mlflow_store(tmp_path):
    """The columns that twinrun reads, as MLflow 3.19 fills them."""
    path = tmp_path / "ml flow.db"
    runs = [
        ("a1", "old", "active"),
        ("b2", "new", "active"),
        ("c3", "new", "active"),
        ("d4", "gone", "deleted"),
    ]
    with contextlib.closing(sqlite3.connect(path)) as store, store:
        store.execute("CREATE TABLE runs (run_uuid, name, lifecycle_stage, start_time)")
        store.execute("CREATE TABLE metrics (key, value, timestamp, run_uuid, step, is_nan)")
        store.execute("CREATE TABLE params (key, value, run_uuid)")
        for number, (run, name, stage) in enumerate(runs):
            store.execute("INSERT INTO runs VALUES (?, ?, ?, ?)", (run, name, stage, number))
            store.executemany(
                "INSERT INTO params VALUES (?, ?, ?)", [("lr", "0.1", run), ("api_key", "hidden", run)]
            )
            last = {"b2": (0.0, 1), "c3": (sys.float_info.max, 0)}.get(run, (6.8407, 0))
            for step, (loss, is_nan) in reversed(
                [*zip(STEPS, [(7.9134, 0), (7.2218, 0), last], strict=True)]
            ):
                store.execute(
                    "INSERT INTO metrics VALUES ('loss', ?, 1700000000000, ?, ?, ?)",
                    (loss, run, step, is_nan),
                )
    return path


def test_mlflows_database(mlflow_store, capsys):
    runs = read(mlflow_store)
    assert [run.name for run in runs] == ["old", "b2", "c3"] and runs[0].settings["lr"] == "0.1"
    np.testing.assert_equal([run.values[-1] for run in runs], [6.8407, np.nan, np.inf])
    assert "hidden" not in runs[0].settings.values()
    assert curves(f"{mlflow_store}#old") == curves(f"{mlflow_store}#a1") == [(STEPS, LOSSES)]
    with pytest.raises(InputError, match=r"several runs named 'new'.*b2, c3"):
        read(f"{mlflow_store}#new")
    assert main(["compare", "-a", str(mlflow_store), "-b", f"{mlflow_store}#old"]) == 2
    assert "holds 3 runs" in capsys.readouterr().err


def test_another_database_is_refused(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "other.db")) as store:
        store.execute("CREATE TABLE notes (text)")
    with pytest.raises(InputError, match="cannot be read as MLflow's store"):
        read(tmp_path / "other.db")


def test_a_tables_memory_grows_with_its_points_and_not_with_its_text(tmp_path):
    def peak(rows):
        path = write(
            tmp_path, "step,loss,note\n" + "".join(f"{step},3.5,{'x' * 200}\n" for step in range(rows))
        )
        tracemalloc.start()
        try:
            assert read(path)[0].steps.size == rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(60_000) - peak(20_000) < 40_000 * 100
