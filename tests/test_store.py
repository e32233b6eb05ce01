import json
import math

import pytest

from twinrun.errors import InputError
from twinrun.formats.store import Manifest, RunFolder
from twinrun.formats.stored_files import write_json
from twinrun.frameworks.megatron.attempts import checkpoints


@pytest.fixture
def folder(tmp_path):
    run = RunFolder(tmp_path / "run")
    run.create(Manifest(id="run", arm="tp1", replicate=0, config={}, first_step=0, last_step=4))
    return run


def record(folder, losses, attempt=None):
    with folder.recorder(attempt or folder.begin_attempt()) as write:
        for step, loss in losses.items():
            write({"step": step, "loss": loss})


def losses(folder):
    return [(row["step"], row["loss"]) for row in folder.metrics()]


def test_a_later_attempt_replaces_all_from_where_it_resumed(folder):
    record(folder, {1: 5.0, 2: 4.0, 3: 3.0, 4: 2.0})
    record(folder, {})
    record(folder, {3: 3.5})
    assert losses(folder) == [(1, 5.0), (2, 4.0), (3, 3.5)]
    assert folder.last_step() == 3


def test_a_row_that_was_cut_off_loses_nothing_else(folder):
    record(folder, {1: 5.0})
    with (folder.path / "metrics-001.jsonl").open("a") as file:
        file.write('{"step": 2, "lo')
    assert (losses(folder), folder.last_step()) == ([(1, 5.0)], 1)
    record(folder, {2: 4.0}, attempt=1)
    assert losses(folder) == [(1, 5.0), (2, 4.0)]


def test_a_nan_is_stored_as_null_and_read_as_nan(folder):
    record(folder, {1: math.nan})
    assert "null" in (folder.path / "metrics-001.jsonl").read_text()
    assert math.isnan(folder.metrics()[0]["loss"])


def test_a_write_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    write_json(tmp_path / "file.json", {"kept": True})
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match=r"No space.*/file\.json"):
        write_json(tmp_path / "file.json", {"kept": False})
    assert [json.loads(path.read_text())["kept"] for path in tmp_path.iterdir()] == [True]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format_version": 2}', "format version 2"),
        ("{}", "no format version"),
        ("{", "damaged"),
        ("[]", "damaged"),
    ],
)
def test_a_manifest_that_cannot_be_read_is_refused_by_name(folder, content, message):
    (folder.path / "manifest.json").write_text(content)
    with pytest.raises(InputError, match=f"manifest.json.*{message}"):
        folder.manifest()


def test_cleaning_the_logs_away_loses_no_step(folder):
    record(folder, {1: 5.0, 2: 4.0})
    folder.log(1).rename(folder.path / "attempt-001 (copy).log")
    record(folder, {2: 4.5})
    assert losses(folder) == [(1, 5.0), (2, 4.5)]


def test_a_record_is_unbroken_until_its_first_hole(folder):
    record(folder, {1: 5.0, 2: 4.0})
    assert folder.unbroken_until() == 2
    record(folder, {4: 2.0})
    assert folder.unbroken_until() == 2


@pytest.mark.parametrize(("recorded", "kept"), [(12, [8, 12]), (7, [4, 8, 12])])
def test_a_checkpoint_is_kept_until_the_record_reaches_a_later_one(tmp_path, recorded, kept):
    for step in (4, 8, 12):
        checkpoints.of_step(tmp_path, step).mkdir()
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("8")
    checkpoints.prune(tmp_path, recorded)
    assert sorted(tmp_path.glob("iter_*")) == [checkpoints.of_step(tmp_path, step) for step in kept]


@pytest.mark.parametrize(
    ("tracker", "recorded", "kept"),
    [("4", 8, [4]), ("", 8, [8]), (None, 8, []), ("8", 8, [8]), ("8", 7, [4]), ("8", 3, [])],
)
def test_a_run_resumes_from_the_last_whole_checkpoint_that_its_record_reaches(
    tmp_path, monkeypatch, tracker, recorded, kept
):
    monkeypatch.setattr(checkpoints, "is_whole", lambda _: True)
    for step in (4, 8):
        checkpoints.of_step(tmp_path, step).mkdir()
        (checkpoints.of_step(tmp_path, step) / "train_state.pt").write_text(str(step))
    (tmp_path / "latest_train_state.pt").touch()
    if tracker is not None:
        (tmp_path / "latest_checkpointed_iteration.txt").write_text(tracker)
    checkpoints.repair(tmp_path, recorded)
    checkpoints.prune(tmp_path, recorded)
    assert list(tmp_path.glob("iter_*")) == [checkpoints.of_step(tmp_path, step) for step in kept]
    assert checkpoints.saved_step(tmp_path) == next(iter(kept), None)
    assert [int(path.read_text()) for path in tmp_path.glob("latest_train_state.pt")] == kept
