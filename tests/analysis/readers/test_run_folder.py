import numpy as np
import pytest
from sample_logs import warned

from twinrun.analysis.readers import read
from twinrun.errors import InputError
from twinrun.formats.store import Manifest, RunFolder


def record(path, state, steps=(1, 2)):
    folder = RunFolder(path)
    config = {"ranks": "emulated", "varied": "rounding"}
    folder.create(
        Manifest(
            id="x",
            arm="tp1",
            replicate=2,
            config=config,
            first_step=0,
            last_step=2,
            fingerprints={"init": "i", "data": "d"},
        )
    )
    with folder.recorder(folder.begin_attempt()) as write:
        for step in steps:
            write(
                {"step": step, "loss": 5 - step, "tokens": 64 * step, "grad_norm": 1.5, "step_seconds": 0.1}
            )
    folder.update(state=state, settings={"lr": "0.1"})
    return path


@pytest.mark.parametrize("metric", [None, "loss", "lm loss"])
def test_finished_run(tmp_path, metric):
    [run] = read(record(tmp_path, "finished"), metric)
    assert (run.name, run.metric, run.sampling, run.warnings) == ("tp1-2", "lm loss", "single_step", ())
    assert (run.values.tolist(), run.tokens.tolist(), list(run.guards)) == ([4, 3], [64, 128], ["grad_norm"])
    assert run.settings == {
        "lr": "0.1",
        "twinrun.init_fingerprint": "i",
        "twinrun.data_fingerprint": "d",
        "twinrun.ranks": "emulated",
        "twinrun.run_id": "x",
        "twinrun.varied": "rounding",
    }


def test_a_finished_run_that_has_lost_steps_is_refused(tmp_path):
    metrics = record(tmp_path, "finished") / "metrics-001.jsonl"
    metrics.write_bytes(metrics.read_bytes()[:-5])
    with pytest.raises(InputError, match="only 1 of its 2 steps"):
        read(tmp_path)


def test_unfinished_run_says_so(tmp_path):
    assert warned(read(record(tmp_path / "a", "running"))[0], "not finished")
    with pytest.raises(InputError, match="no step yet"):
        read(record(tmp_path / "b", "running", steps=()))


@pytest.mark.parametrize("steps", [(), (1, 2)])
def test_diverged_run_is_non_finite_even_if_that_step_was_not_recorded(tmp_path, steps):
    assert np.isnan(read(record(tmp_path, "diverged", steps))[0].values[-1])
