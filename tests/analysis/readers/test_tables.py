import gzip

import numpy as np
import pytest
from sample_logs import warned, write

from twinrun.analysis.readers import read
from twinrun.errors import InputError

CLEAN = "step,loss,tokens\n500,3.125,4000\n1000,2.75,8000\n1500,2.5,12000\n"
SAVED_OTHERWISE = {
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "spaces after commas": CLEAN.replace(",", ", "),
    "byte order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no-break spaces": CLEAN.replace(",", ",\xa0"),
    "upper case": CLEAN.upper(),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "title": "Loss by step, run of May 3\n\n" + CLEAN,
    "title that names the axis": "Loss, step, and tokens\n" + CLEAN,
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "comments": "# seed 3\n" + CLEAN + "# done\n",
    "no final newline": CLEAN.rstrip(),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "header twice": CLEAN.replace("1000,", "step,loss,tokens\n1000,", 1),
    "index column": ",step,loss,tokens\n0,500,3.125,4000\n1,1000,2.75,8000\n2,1500,2.5,12000\n",
    "newest first": "step,loss,tokens\n1500,2.5,12000\n1000,2.75,8000\n500,3.125,4000\n",
    "thousands": 'step,loss,tokens\n500,3.125,"4,000"\n"1,000",2.75,"8,000"\n"1,500",2.5,"12,000"\n',
    "points for thousands": "step;loss;tokens\n500;3,125;4.000\n1.000;2,75;8.000\n1.500;2,5;12.000\n",
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("way", SAVED_OTHERWISE)
def test_table_saved_another_way_gives_the_same_run(tmp_path, way):
    [run] = read(write(tmp_path, SAVED_OTHERWISE[way], "any.name"))
    assert (run.steps.tolist(), run.values.tolist()) == ([500, 1000, 1500], [3.125, 2.75, 2.5])
    assert (run.metric, run.tokens.tolist(), run.warnings) == ("loss", [4000, 8000, 12000], ())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("step;loss\n1;3,125\n2;2,750\n", "line 2: '3,125' .* decimal comma or a thousands separator"),
        ("step,loss\n1,3,1\n2,2,7\n", "line 2: the row has 3 cells"),
        ("step,loss\n1,3.1\n2,oops\n", "line 3: 'oops' .* is not a number"),
        ("step,loss\n1,3.1\n,2.9\n", "line 3: 'loss' has a value, but 'step' has none"),
        ("step,loss\n1,3.1\nnan,2.9\n", "steps is not a finite number"),
        ("step,loss,loss\n1,3.1,3.2\n", "two columns named 'loss'"),
        ("step,loss\n", "no rows"),
        ("loss,step\n3.1,1\n#DIV/0!,2\n", "line 3: '#DIV/0!'"),
        ("note,step,loss\n,1,3\n,2,2\n,4,1.5\nTotal,7,6.5\n", "line 5 is the total"),
        pytest.param("step,loss" + ",x" * 2000 + "\n" + "1,2\n" * 2000, "no table", id="ragged"),
        pytest.param(
            "name,step,loss\n" + "".join(f"n{n},1,2\n" for n in range(1001)), "1000 runs", id="runs"
        ),
        ("step,accuracy\n1,0.5\n", "no training loss .*'accuracy'"),
        ("step,loss_a,loss_b\n1,2,3\n", "several losses.*'loss_a', 'loss_b'"),
        ("run,step,loss\na,1,3.0\n,2,2.0\n", "line 3: the row does not name its run"),
        (CLEAN.encode("utf-16"), "UTF-16 text. Save it as UTF-8"),
    ],
)
def test_unclear_table_gets_a_message_that_names_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(write(tmp_path, text))


@pytest.mark.parametrize(
    ("last", "kept"), [("6,2.1", False), ("6", False), ('6,"2.1', False), ("6,2.125", True)]
)
def test_last_row_without_a_newline_is_dropped_only_if_it_is_short(tmp_path, last, kept):
    [run] = read(write(tmp_path, "step,loss\n" + "".join(f"{step},3.125\n" for step in range(1, 6)) + last))
    assert (run.steps[-1] == 6) == kept != warned(run, "cut off")


def test_empty_loss_is_a_nan_only_at_the_end_of_a_dense_column(tmp_path):
    def run_of(*losses):
        rows = "".join(f"{step},{loss},0.1\n" for step, loss in enumerate(losses))
        return read(write(tmp_path, "step,loss,lr\n" + rows))[0]

    assert np.isnan(run_of(5, 4, 3, "", "").values).tolist() == [False] * 3 + [True] * 2
    hole = run_of(5, 4, "", 3, 2)
    assert hole.values.tolist() == [5, 4, 3, 2] and warned(hole, "empty at step 2")
    sparse = run_of(5, "", 4, "", 3, "")
    assert sparse.values.tolist() == [5, 4, 3] and not sparse.warnings


def test_lightning_rows_are_merged_by_step(tmp_path):
    text = "epoch,grad_norm,step,train_loss_epoch,train_loss_step,val_loss\n0,,9,,5.0,\n0,1.5,9,,,\n"
    path = write(tmp_path, text + "0,2.5,19,,4.0,\n0,,20,,,4.5\n0,,20,4.6,,\n")
    [run] = read(path)
    assert (run.values.tolist(), run.guards["grad_norm"].tolist(), run.warnings) == ([5, 4], [1.5, 2.5], ())
    assert read(path, "val_loss")[0].kind == "validation_loss"


def test_run_column_gives_several_runs(tmp_path):
    runs = read(write(tmp_path, "run,step,loss\na,1,3\nb,1,4\na,2,2\nb,2,3\n"))
    assert [(run.name, run.values.tolist()) for run in runs] == [("a", [3, 2]), ("b", [4, 3])]
    assert runs[0].location != runs[1].location


def test_tokens_that_are_no_running_count_are_not_the_axis(tmp_path):
    [run] = read(write(tmp_path, "step,loss,tokens\n1,3,4096\n2,2,4096\n"))
    assert run.tokens is None and warned(run, "does not rise")


def test_tensorboard_export_takes_its_metric_from_the_file_name(tmp_path):
    def export(points):
        return "Step,Value,Wall time,\n" + "".join(f"{step},3.5,17.5,\n" for step in range(points))

    [named] = read(write(tmp_path, export(3), "run-tb-tag-val_loss.csv"), "val_loss")
    assert (named.metric, named.kind, named.warnings) == ("val_loss", "validation_loss", ())
    [unnamed] = read(write(tmp_path, export(1000), "export.csv"))
    assert warned(unnamed, "does not name its metric") and warned(unnamed, "sample of 1,000")


def test_wandb_export(tmp_path):
    header = ",".join(f'"{run} - lm loss{twin}"' for run in ("a - 1", "b") for twin in ("", "__MIN", "__MAX"))
    text = f'"Step",{header}\n"1","3","3","3","4","3.9","4.1"\n"2","2","2","2","","",""'
    first, second = read(write(tmp_path, text))
    assert (first.name, first.values.tolist(), first.sampling, first.warnings) == (
        "a - 1",
        [3, 2],
        "single_step",
        (),
    )
    assert second.values.tolist() == [4] and warned(second, "smoothed or averaged")


@pytest.mark.parametrize("sampled", [False, True])
def test_wandb_export_with_uneven_steps_may_be_a_sample(tmp_path, sampled):
    rows = "".join(f"{10 * index + sampled * (index * index % 7)},3.5\n" for index in range(600))
    assert warned(read(write(tmp_path, "Step,a - loss\n" + rows))[0], "only a sample") == sampled


def test_bare_pairs(tmp_path):
    [run] = read(write(tmp_path, "1 8.5\n2 7.25\n"))
    assert run.values.tolist() == [8.5, 7.25] and warned(run, "taken for the training loss")
