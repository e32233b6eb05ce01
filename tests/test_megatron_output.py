import math

from sample_logs import megatron_arguments, megatron_line

from twinrun.formats.megatron_output import parse_arguments, parse_iteration


def test_iteration_line_becomes_a_row_of_metrics():
    line = megatron_line(7, 3.5, prefix="\x1b[1m3: ", extra=" params norm: 20.250 |")
    assert parse_iteration(line.replace(" 56 |", " 56/     800 (7.00%) |")).metrics() == {
        "step": 7,
        "loss": 3.5,
        "samples": 56,
        "grad_norm": 1.5,
        "param_norm": 20.25,
        "learning_rate": 3e-4,
        "step_seconds": 0.25,
    }


def test_missing_loss_is_a_nan_unless_the_step_was_skipped():
    assert math.isnan(parse_iteration(megatron_line(7, None)).metrics()["loss"])
    assert "loss" not in parse_iteration(megatron_line(7, 0.0, skipped=1)).metrics()


def test_other_lines_are_no_iterations():
    assert parse_iteration("saving checkpoint at iteration       5 to /ck") is None
    assert parse_iteration("Training epoch 1, iteration 0/999 | global_step: 19 |") is None


def test_argument_dump():
    arguments = {"lr": "0.1", "data_path": "['a ... b', 'c']", "empty": "", "x" * 47: "1", "y" * 60: "True"}
    noise = "async_io ............... [NO] ....... [OKAY]\n> building the model ...\n"
    assert parse_arguments(noise + megatron_arguments("0: ", **arguments) + noise) == arguments
