import json
import subprocess
import sys

import pytest
from sample_logs import megatron_arguments, megatron_line, megatron_log, write

from twinrun.cli import main


def read_json(capsys, *arguments):
    assert main(["read", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_text_shows_what_was_understood(tmp_path, capsys):
    path = write(tmp_path, megatron_log(range(1, 9), seq_length=128) + megatron_log(range(6, 21)))
    assert main(["read", str(path)]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    for fact in ("train.log format Megatron", "metric lm loss", "step 1 to 20", "tokens 1,024 to 20,480"):
        assert fact in shown
    assert "axis tokens" in shown and "goes back from 8 to 6" in shown and "restarts none" not in shown


def test_json_has_null_for_a_nan(tmp_path, capsys):
    content = read_json(capsys, write(tmp_path, megatron_line(1, 4.5) + megatron_line(2, None)))
    [run] = content["runs"]
    assert content["format_version"] == 1
    assert (run["name"], run["metric"], run["steps"], run["values"]) == (
        "train.log",
        "lm loss",
        [1, 2],
        [4.5, None],
    )
    assert run["warnings"] == ["lm loss is not finite at step 2."]


def test_bad_file_is_exit_status_2_and_no_output(tmp_path, capsys):
    assert main(["read", str(write(tmp_path, "")), "--json"]) == 2
    captured = capsys.readouterr()
    assert not captured.out and "twinrun reads" in captured.err


@pytest.mark.parametrize("flags", [[], ["--metric", "typo"]])
def test_a_logs_text_cannot_steer_the_terminal(tmp_path, capsys, flags):
    path = write(tmp_path, "run,step,loss,\x1b]0;x\x07\n[red]\x1b[2J,1,3.0,1\n", "\x1b[2J.csv")
    main(["read", str(path), *flags])
    shown = "".join(capsys.readouterr())
    assert "\x1b" not in shown and "[red]" in shown


def test_arguments_come_from_the_first_ranks_file(tmp_path, capsys):
    first = write(tmp_path, megatron_arguments(seq_length=4, seed=1), "rank0.log")
    [run] = read_json(capsys, first, write(tmp_path, megatron_log([1, 2]), "rank1.log"))["runs"]
    assert run["tokens"] == [32, 64]
    other_run = write(tmp_path, megatron_log([1, 2], seq_length=4, seed=1), "other.log")
    for sources in ([first], [first, other_run]):
        assert main(["read", *map(str, sources)]) == 2
        assert "no iteration line" in capsys.readouterr().err


def segment(folder, name, first, last, offset=0.0, **arguments):
    return write(folder, megatron_log(range(first, last + 1), offset, **arguments), name)


def test_stitch_orders_segments_by_step_and_takes_the_last_value(tmp_path, capsys):
    paths = [segment(tmp_path, *arguments) for arguments in (("a", 6, 20, 1), ("b", 1, 8), ("c", 6, 9, 2))]
    [run] = read_json(capsys, *paths, "--stitch")["runs"]
    [whole] = read_json(capsys, segment(tmp_path, "whole", 1, 20))["runs"]
    assert run["samples"] == whole["samples"]
    assert run["values"] == pytest.approx(
        [value + (index >= 5) for index, value in enumerate(whole["values"])]
    )
    assert "missing" not in str(run["warnings"]) and "settings change" not in str(run["warnings"])


def test_stitch_names_a_hole_and_a_changed_setting(tmp_path, capsys):
    paths = segment(tmp_path, "a", 1, 5, lr=1), segment(tmp_path, "b", 11, 15, lr=2)
    warnings = str(read_json(capsys, *paths, "--stitch")["runs"][0]["warnings"])
    assert "seems to be missing" in warnings and "settings change between a and b: lr" in warnings


@pytest.mark.parametrize(
    ("names", "saves"),
    [
        (["x/11.out", "x/13.out", "y/12.out", "y/14.out"], "----"),
        (["seed1-part1.log", "seed1-part2.log", "seed2-part1.log", "seed2-part2.log"], "----"),
        (["11.out", "13.out", "12.out", "14.out"], "xxyy"),
    ],
)
def test_stitch_keeps_requeued_replicates_apart(tmp_path, capsys, names, saves):
    spans = [(1, 5, 0), (6, 10, 0), (1, 5, 100), (6, 10, 100)]
    paths = [
        segment(tmp_path, name, *span, save=save)
        for name, span, save in zip(names, spans, saves, strict=True)
    ]
    low, high = read_json(capsys, *paths, "--stitch")["runs"]
    assert len(low["steps"]) == len(high["steps"]) == 10 and max(low["values"]) < 100 < min(high["values"])


def test_stitch_does_not_guess(tmp_path, capsys):
    paths = [segment(tmp_path, f"{job}.out", *span) for job, span in enumerate([(1, 5), (1, 5), (6, 9)])]
    assert main(["read", *map(str, paths), "--stitch"]) == 2
    assert "Cannot tell which segment" in capsys.readouterr().err


def test_reading_imports_nothing_heavy(tmp_path):
    code = "import sys; from twinrun.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", code, "read", str(segment(tmp_path, "a.log", 1, 3))]
    imported = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.split()
    assert "numpy" in imported and not {"torch", "pandas", "wandb", "tensorboard", "scipy"} & set(imported)
