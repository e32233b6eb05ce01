import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_logs import falling, megatron_arguments, megatron_line, megatron_log, warned, write

from twinrun.analysis.readers import read
from twinrun.analysis.readers.frameworks import megatron
from twinrun.analysis.readers.runs.curve import build_run
from twinrun.errors import InputError

ABORT = "RuntimeError: Rank 3, device 3: found NaN in local forward loss calculation\n"


def read_text(folder, text, metric=None):
    [run] = read(write(folder, text), metric)
    return run


def test_clean_log_has_axes_guards_and_no_warning(tmp_path):
    run = read_text(tmp_path, megatron_log(range(1, 6), seq_length=32, log_interval=1))
    assert (run.metric, run.kind, run.sampling, run.warnings) == (
        "lm loss",
        "training_loss",
        "single_step",
        (),
    )
    assert run.values.tolist() == [falling(step) for step in range(1, 6)]
    assert run.samples.tolist() == [8, 16, 24, 32, 40]
    assert run.tokens.tolist() == [256, 512, 768, 1024, 1280]
    assert run.guards["grad_norm"].tolist() == [1.5] * 5
    assert run.step_seconds.tolist() == [0.25] * 5
    assert run.settings == {"seq_length": "32", "log_interval": "1", "global_batch_size": "8"}


@pytest.mark.parametrize("prefix", ["12: ", "[default7]:", "\x1b[32m[rank-7/8]\x1b[0m INFO | train:12 - "])
def test_prefixes_and_repeated_lines_change_nothing(tmp_path, prefix):
    lines = "".join(megatron_line(step, falling(step), prefix=prefix) * 2 for step in range(1, 6))
    run = read_text(tmp_path, megatron_arguments(prefix, hidden_size=64) + lines)
    assert run.values.tolist() == [falling(step) for step in range(1, 6)]
    assert (run.settings["hidden_size"], run.warnings) == ("64", ())


def test_two_ranks_on_one_line(tmp_path):
    assert read_text(tmp_path, megatron_line(1, 5.0).rstrip() + megatron_line(2, 4.0)).values.tolist() == [
        5,
        4,
    ]


def test_longer_interval_gives_means(tmp_path):
    assert read_text(tmp_path, megatron_log([1, 2, 4, 6, 8])).sampling == "interval_mean"


@pytest.mark.parametrize(
    "line",
    [
        megatron_line(3, None),
        megatron_line(3, None, grad_norm=math.nan),
        megatron_line(3, math.inf),
        megatron_line(3, None, scale=512, skipped=1, nans=1),
        ABORT,
    ],
)
def test_every_sign_of_a_nan_is_a_nan(tmp_path, line):
    run = read_text(tmp_path, megatron_log([1, 2]) + line)
    assert run.steps.tolist() == [1, 2, 3] and run.samples.tolist() == [8, 16, 24]
    assert np.isfinite(run.values).tolist() == [True, True, False]


def test_missing_loss_is_a_nan_unless_the_whole_interval_was_skipped(tmp_path):
    before = megatron_log([10, 20])
    assert np.isnan(read_text(tmp_path, before + megatron_line(30, None, skipped=2)).values[-1])
    assert read_text(tmp_path, before + megatron_line(30, None, skipped=10)).steps.tolist() == [10, 20]


@pytest.mark.parametrize("placeholder", [None, 0.0])
def test_skipped_step_is_no_data(tmp_path, placeholder):
    skipped = megatron_line(2, placeholder, scale=512, skipped=1, grad_norm=math.nan)
    run = read_text(tmp_path, megatron_log([1]) + skipped + megatron_log([3]))
    assert run.steps.tolist() == [1, 3] and np.isfinite(run.values).all() and warned(run, "skipped at step 2")


def test_uncounted_overflow_is_forgiven_once(tmp_path):
    text = megatron_line(1, 5.0, scale=1024) + megatron_line(2, None, scale=512)
    once = read_text(tmp_path, text)
    assert once.steps.tolist() == [1] and warned(once, "missing at step 2")
    assert np.isnan(read_text(tmp_path, text + megatron_line(3, None, scale=256)).values[-1])


def test_replay_takes_the_last_value(tmp_path):
    run = read_text(tmp_path, megatron_log(range(1, 9)) + megatron_log(range(6, 11), offset=1))
    assert run.values.tolist() == pytest.approx([falling(step) + (step > 5) for step in range(1, 11)])
    assert warned(run, "from 8 to 6") and warned(run, "Replays disagree at 3 steps from 6 to 8")
    assert not warned(run, "earlier attempt")


def test_nan_that_a_restart_got_past_is_named(tmp_path):
    run = read_text(tmp_path, megatron_log([10, 20, 30]) + ABORT + megatron_log([30, 40, 50]))
    assert np.isfinite(run.values).all() and warned(run, "An earlier attempt was not finite at step 40")


@pytest.mark.parametrize(("second_lr", "changed"), [(0.1, False), (0.2, True)])
def test_arguments_that_change_at_a_restart(tmp_path, second_lr, changed):
    text = megatron_log([1, 2], lr=0.1, load="/a") + megatron_log([3, 4], lr=second_lr, load="/b")
    expected = ("The arguments change at a restart: lr.",) if changed else ()
    assert read_text(tmp_path, text).warnings == expected


def test_cut_off_last_line_is_dropped_wherever_it_ends(tmp_path):
    last = megatron_line(3, 4.0).rstrip("\n")
    for end in range(2, len(last), 7):
        run = read_text(tmp_path, megatron_log([1, 2]) + last[:end])
        assert run.steps.tolist() == [1, 2] and warned(run, "cut off")
    whole = read_text(tmp_path, megatron_log([1, 2]) + last)
    assert whole.steps.tolist() == [1, 2, 3] and not whole.warnings


def test_other_metrics(tmp_path):
    result = " validation loss at iteration {} | lm loss value: {:.6E} | lm loss PPL: 2.000000E+01 | \n"
    text = "".join(
        megatron_line(step, 5.0, extra=" load_balancing_loss: 1.250000E+00 |") + result.format(step, 9 - step)
        for step in (1, 2)
    )
    text += result.format("2 on test set", 1.0)
    validation = read_text(tmp_path, text, "lm loss validation")
    assert (validation.kind, validation.values.tolist()) == ("validation_loss", [8, 7])
    assert validation.samples.tolist() == [8, 16]
    assert read_text(tmp_path, text).values.tolist() == [5, 5]
    assert read_text(tmp_path, text, "load_balancing_loss").values.tolist() == [1.25, 1.25]
    assert read_text(tmp_path, text, "grad_norm").kind == "other"
    with pytest.raises(InputError, match=r"no metric 'typo'.*'lm loss'"):
        read_text(tmp_path, text, "typo")


def test_secrets_never_reach_the_settings(tmp_path):
    text = megatron_log(
        [1], wandb_api_key="sesame", data_path="s3://me:sesame@bucket/x", tokenizer_type="BPE"
    )
    found = read_text(tmp_path, text).settings
    assert "sesame" not in str(found) and found["tokenizer_type"] == "BPE"


def test_first_loss_after_megabytes_of_other_output(tmp_path):
    text = (
        megatron_arguments(seq_length=4) + "NCCL INFO channel 00 : 0 1 2 3\n" * 80_000 + megatron_log([1, 2])
    )
    assert read_text(tmp_path, text).tokens.tolist() == [32, 64]


ODD_LINES = {
    "ordinary": lambda step: megatron_line(step, falling(step)),
    "nan": lambda step: megatron_line(step, None),
    "nan gradient": lambda step: megatron_line(step, 3.0, grad_norm=math.nan),
    "printed nan": lambda step: megatron_line(step, math.nan, grad_norm=math.nan),
    "zero": lambda step: megatron_line(step, 0.0),
    "damaged": lambda step: megatron_line(step, 3.0).replace("250.0", "2.5.0"),
    "skipped": lambda step: megatron_line(step, 0.0, skipped=1),
    "counted nan": lambda step: megatron_line(step, 3.0, skipped=1, nans=1),
    "overflow": lambda step: megatron_line(step, None, scale=0.5),
    "other layout": lambda step: megatron_line(step, 3.0, extra=" params norm: 12.500 |"),
    "cut": lambda step: megatron_line(step, 3.0)[: 90 + step % 150] + "\n",
    "replay": lambda step: megatron_line(step - 5, 3.0),
    "abort": lambda step: ABORT,
    "timers": lambda step: "time (ms) | forward: 1.0 |\n",
}


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.sampled_from(["ordinary", "nan", "counted nan", "printed nan"]),
    st.lists(st.sampled_from(sorted(ODD_LINES)), max_size=25),
)
def test_reading_many_lines_at_once_equals_reading_them_singly(usual, kinds):
    start = megatron_log([1]) + "".join(map(ODD_LINES[usual], range(2, 121)))
    rest = "".join(ODD_LINES[kind](step) for step, kind in enumerate(kinds, 121))
    # The layout is learnt from one block and applied to the next.
    singly, at_once = (
        build_run(megatron.read(blocks, None), None) for blocks in ([start + rest], [start, rest])
    )
    np.testing.assert_equal(vars(at_once), vars(singly))
