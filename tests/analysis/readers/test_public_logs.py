import json

import numpy as np
import pytest
from sample_logs import PUBLIC_DATA, needs_public_data, warned

from twinrun.analysis.readers import read
from twinrun.errors import InputError

pytestmark = needs_public_data
ANSWERS = json.loads((PUBLIC_DATA / "logs.json").read_text()) if PUBLIC_DATA.is_dir() else {}
REAL = PUBLIC_DATA / "megatron-0.21"


@pytest.mark.parametrize("name", [name for name, answer in ANSWERS.items() if answer.get("points") != 0])
def test_public_log_gives_its_known_answer(name):
    runs = read(
        PUBLIC_DATA / "logs" / name, "train_disc_loss" if name == "lightning_metrics_nan.csv" else None
    )
    expected = ANSWERS[name].get("runs", {name: ANSWERS[name]})
    assert [run.name for run in runs] == list(expected)
    for run, answer in zip(runs, expected.values(), strict=True):
        assert run.steps.size == answer["points"]
        ends = [[run.steps[at], run.values[at]] for at in (0, -1)]
        np.testing.assert_array_equal(ends, np.array([answer["first"], answer["last"]], dtype=float))
        assert warned(run, "Replays disagree") == bool(answer.get("conflicting_steps"))


def test_log_of_skipped_steps_has_no_points():
    with pytest.raises(InputError, match="Every step was skipped at 3 steps"):
        read(PUBLIC_DATA / "logs" / "megatron_all_skipped.log")


def test_two_losses_are_offered_as_choices():
    with pytest.raises(InputError, match="'train_disc_loss', 'train_gen_loss'"):
        read(PUBLIC_DATA / "logs" / "lightning_metrics_nan.csv")


@pytest.mark.parametrize("text", ["tp1_log1/rank1.log", "gtp2_log1/rank1.log", "restart/stdout.log"])
def test_standard_output_agrees_with_the_event_files(text):
    [printed], [events] = read(REAL / text), read((REAL / text).parent)
    assert printed.steps.tolist() == events.steps.tolist() == list(range(1, 21))
    np.testing.assert_allclose(printed.values, events.values, rtol=1e-6)
    np.testing.assert_allclose(printed.guards["grad_norm"], events.guards["grad_norm"], atol=1e-3)
    assert printed.samples.tolist() == events.samples.tolist()
    assert warned(printed, "from 8 to 6") == warned(events, "from 8 to 6") == text.startswith("restart")


def test_log_interval_five_prints_means_of_the_logged_steps():
    [printed], [events] = read(REAL / "gtp2_log5/rank1.log"), read(REAL / "gtp2_log5/tb")
    assert (printed.sampling, events.sampling) == ("interval_mean", "single_step")
    assert printed.steps.tolist() == [1, 5, 10, 15, 20]
    np.testing.assert_allclose(printed.values[1:], events.values.reshape(4, 5).mean(axis=1), rtol=1e-6)


@pytest.mark.parametrize("source", ["nan_abort/stdout.log", "nan_logged/stdout.log", "nan_logged/tb"])
def test_real_nan_is_found(source):
    [run] = read(REAL / source)
    assert np.isfinite(run.values[0]) and np.isnan(run.values[1:]).all() and run.steps[1] == 2


def test_event_file_of_an_aborted_run_says_that_it_ends_early():
    assert warned(read(REAL / "nan_abort/tb")[0], "ends at step 1 of 20")
    assert not read(REAL / "tp1_log1/tb")[0].warnings
