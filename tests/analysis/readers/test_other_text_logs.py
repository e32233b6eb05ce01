import json
import math

import numpy as np
import pytest
from sample_logs import titan_line, warned, write

from twinrun.analysis.readers import read
from twinrun.errors import InputError

TITAN_START = (
    "INFO - Building device mesh with parallelism: pp=1\n"
    "INFO - Building llama3 8B with TransformerModelArgs(dim=4096)\n"
    "INFO - Preparing c4 dataset from allenai/c4\n"
    "INFO - Trainer is initialized with local batch size 2, global batch size 16, "
    "gradient accumulation steps 1, sequence length 128, total steps 100 (warmup 10)\n"
)


def test_torchtitan_with_its_start_up_and_validation(tmp_path):
    validation = "INFO - \x1b[33mvalidate step: 10  \x1b[32mloss:  6.5000  \x1b[36mmemory:  1.00GiB(1.00%)\n"
    path = write(tmp_path, TITAN_START + titan_line(1, 8.0) + titan_line(10, 7.0) + validation)
    [run] = read(path)
    assert (run.values.tolist(), run.tokens.tolist(), run.warnings) == ([8, 7], [2048, 20480], ())
    assert (run.settings["flavor"], run.settings["dataset"], run.sampling) == (
        "llama3 8B",
        "c4",
        "single_step",
    )
    assert read(path, "validation loss")[0].values.tolist() == [6.5]


@pytest.mark.parametrize("placeholder", [-1.0, -4.0])
def test_torchtitan_wrong_pipeline_stage(tmp_path, placeholder):
    first_stage = [titan_line(step, placeholder) for step in (1, 2)]
    with pytest.raises(InputError, match="wrong pipeline stage"):
        read(write(tmp_path, "".join(first_stage)))
    all_stages = "".join(titan_line(step, 9.0 - step) + first_stage[step - 1] for step in (1, 2))
    [run] = read(write(tmp_path, all_stages))
    assert (run.values.tolist(), run.warnings) == ([8, 7], ())


def test_torchtitan_nan_and_cut_off_line(tmp_path):
    start = titan_line(1, 8.0)
    assert np.isnan(read(write(tmp_path, start + titan_line(2, math.nan)))[0].values[-1])
    [cut] = read(write(tmp_path, start + titan_line(2, 7.12345).partition("345")[0]))
    assert cut.steps.tolist() == [1] and warned(cut, "cut off")


def test_overflow_that_the_run_survives_is_only_a_warning(tmp_path):
    [run] = read(write(tmp_path, titan_line(1, 8.0, grad_norm=math.inf) + titan_line(2, 7.0)))
    assert run.values.tolist() == [8, 7] and warned(run, "grad norm is not finite at step 1")


def nemo_line(step, loss, extra=""):
    return (
        f"Training epoch {step // 3}, iteration {step % 3}/99 | lr: 1e-05 | global_batch_size: 4 | "
        f"global_step: {step} | reduced_train_loss: {loss} | consumed_samples: {4 * step + 4}{extra}\n"
    )


def test_nemo_counts_global_steps_and_warns_of_its_digits(tmp_path):
    stale = ["", " | val_loss: 7.5", " | val_loss: 7.5", " | val_loss: 6", " | val_loss: 6"]
    path = write(tmp_path, "".join(nemo_line(step, 9 - step / 2, stale[step]) for step in range(5)))
    [run] = read(path)
    assert (run.steps.tolist(), run.values[-1], run.samples[-1]) == ([0, 1, 2, 3, 4], 7, 20)
    assert run.sampling == "single_step" and warned(run, "4 significant digits")
    assert read(path, "val_loss")[0].steps.tolist() == [1, 3]


def test_nemo_averages_over_a_longer_interval(tmp_path):
    [run] = read(write(tmp_path, nemo_line(9, 8.5) + nemo_line(19, "nan")))
    assert (run.sampling, run.samples) == ("interval_mean", None) and np.isnan(run.values[1])


def test_nemo_progress_bar(tmp_path):
    bar = "\rEpoch 0: :  1%| | 2/99 [00:10<01:00, v_num=3-16, reduced_train_loss={}, global_step={}]"
    [run] = read(
        write(tmp_path, bar.format(7.56, "1.000") + bar.format(7.5, "2.000") + bar.format(3, "3.1e+4"))
    )
    assert run.values.tolist() == [7.56, 7.5] and warned(run, "3 significant") and warned(run, "rounds steps")


def mllog(key, value, **metadata):
    return f"0: :::MLLOG {json.dumps({'namespace': '', 'key': key, 'value': value, 'metadata': metadata})}\n"


def test_mlperf(tmp_path):
    text = mllog("submission_benchmark", "llama31_8b") + mllog("max_sequence_length", 10)
    text += mllog("tracked_stats", {"throughput": 1.0}, step=1)
    for samples in (32, 64):
        text += mllog("tracked_stats", {"reduced_train_loss": 100 / samples}, samples_count=samples)
        text += mllog("eval_accuracy", 200 / samples, samples_count=samples)
    [run] = read(write(tmp_path, text))
    assert (run.steps.tolist(), run.samples.tolist(), run.tokens.tolist()) == ([32, 64], [32, 64], [320, 640])
    assert run.values.tolist() == [3.125, 1.5625] and not run.warnings
    assert read(write(tmp_path, text), "eval_accuracy")[0].kind == "validation_loss"
    assert read(write(tmp_path, text.replace("llama31_8b", "resnet")), "eval_accuracy")[0].kind == "other"
    assert warned(read(write(tmp_path, ':::MLLOG {"key\n' + text))[0], "1 damaged")


def test_mlperf_without_a_training_loss_offers_what_it_has(tmp_path):
    with pytest.raises(InputError, match="--metric: 'eval_accuracy'"):
        read(write(tmp_path, mllog("eval_accuracy", 3.3, epoch_num=1024)))
