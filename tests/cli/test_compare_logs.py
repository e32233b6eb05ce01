"""`twinrun compare` on frameworks' logs as they are."""

import json

import numpy as np
import pytest
from sample_logs import (
    MEGATRON_DONE,
    PUBLIC_DATA,
    falling,
    megatron_line,
    megatron_log,
    needs_public_data,
    scalar,
    write,
    write_events,
)

from twinrun.cli import main

STEPS = range(1, 41)
REAL = PUBLIC_DATA / "megatron-0.21"


@pytest.fixture
def compare(capsys):
    def run(baseline, candidate, *flags):
        """The comparison, or the error message."""
        status = main(["compare", "-a", *map(str, baseline), "-b", *map(str, candidate), *flags, "--json"])
        captured = capsys.readouterr()
        assert status in (0, 2)
        return captured.err if status else json.loads(captured.out)["comparisons"][0]

    return run


def arm(folder, shift=0.0, steps=STEPS, **arguments):
    return [
        write(
            folder,
            megatron_log(steps, shift + noise, seq_length=16, **arguments) + MEGATRON_DONE,
            f"{index}/train.log",
        )
        for index, noise in enumerate((0.0, 0.0002, -0.0003))
    ]


@pytest.mark.parametrize(("shift", "verdict"), [(0.05, "worse"), (0.0001, "equivalent")])
def test_verdict_on_megatron_logs(tmp_path, compare, shift, verdict):
    result = compare(arm(tmp_path / "old", lr=1), arm(tmp_path / "new", shift, lr=2))
    assert result["verdict"] == verdict and "NOT " not in str(result["warnings"])


def test_nan_that_shows_only_as_a_missing_field(tmp_path, compare):
    candidate = arm(tmp_path / "new")
    candidate[1].write_text(candidate[1].read_text() + megatron_line(41, None))
    assert compare(arm(tmp_path / "old"), candidate)["verdict"] == "diverged"


def test_segments_are_never_replicates(tmp_path, compare):
    parts = [
        write(tmp_path, megatron_log(steps), f"{steps[0]}.log") for steps in (range(1, 25), range(21, 41))
    ]
    parts[1].write_text(parts[1].read_text() + MEGATRON_DONE)
    whole = [write(tmp_path, megatron_log(STEPS) + MEGATRON_DONE)]
    assert "Add --stitch" in compare(parts, whole)
    assert compare(parts, whole, "--stitch")["verdict"] == "identical"


def test_replicates_that_branch_from_one_checkpoint_are_no_segments(tmp_path, compare):
    steps = range(501, 541)
    assert (
        compare(arm(tmp_path / "a", steps=steps), arm(tmp_path / "b", 0.05, steps), "--stitch")["verdict"]
        == "worse"
    )


def test_replicate_whose_first_steps_were_skipped_is_no_segment(tmp_path, compare):
    baseline = [*arm(tmp_path / "a")[:2], arm(tmp_path / "late", steps=range(4, 41))[2]]
    assert compare(baseline, arm(tmp_path / "b", 0.05))["verdict"] == "worse"


def test_one_run_in_two_formats_or_twice_is_no_replicate(tmp_path, compare):
    losses = {step: float(np.float32(falling(step) + step / 3e5)) for step in STEPS}
    printed = write(tmp_path, "".join(megatron_line(*point) for point in losses.items()))
    events = write_events(
        tmp_path / "events", [(step, scalar("lm loss", loss)) for step, loss in losses.items()]
    )
    assert "given twice" in compare([printed, printed], arm(tmp_path / "b"))
    assert "the same run, not replicates" in compare([printed, events], arm(tmp_path / "b"))


def test_interval_means_are_never_compared_with_single_steps(tmp_path, compare):
    assert "mean" in compare(arm(tmp_path / "a"), arm(tmp_path / "b", steps=range(5, 41, 5))).lower()


@needs_public_data
def test_lookalike_pair_is_called_out(compare):
    baseline, candidate = ([PUBLIC_DATA / "logs" / f"megatron_2021_skipped_pp{size}.log"] for size in (4, 8))
    warnings = str(compare(baseline, candidate)["warnings"])
    assert "NOT A MATCHED PAIR" in warnings and "hidden_size 6144 vs 7168" in warnings


@needs_public_data
def test_real_matched_pair_by_rank_logs(compare):
    result = compare(*(sorted((REAL / name).glob("*.log")) for name in ("tp1_log1", "gtp2_log1")))
    assert abs(result["delta_pct"]) < 0.01 and "NOT " not in str(result["warnings"])


@needs_public_data
@pytest.mark.parametrize("case", ["nan_abort", "nan_logged"])
def test_real_nan_is_diverged(compare, case):
    assert compare([REAL / "tp1_log1/rank1.log"], [REAL / case / "stdout.log"])["verdict"] == "diverged"
