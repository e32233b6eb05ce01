"""Recordings that are old, incomplete or damaged, and `diff --records` itself."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from written_recordings import write

from twinrun.cli import main
from twinrun.errors import InputError
from twinrun.workflows.audit_records import audit_records
from twinrun.workflows.diff_records import diff_records

FROZEN = Path(__file__).parents[1] / "frozen"


@pytest.fixture
def arms(tmp_path):
    return write(tmp_path / "a"), write(tmp_path / "b", last_update=2)


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_the_command_needs_no_torch_and_prints_the_keys_of_diff(arms):
    code = "import sys; sys.modules['torch'] = None; from twinrun.cli import main; sys.exit(main())"
    words = [sys.executable, "-c", code, "diff", "--records", *arms, "--json"]
    ran = subprocess.run(words, capture_output=True, timeout=60, check=False)
    result = json.loads(ran.stdout)
    assert (ran.returncode, result["stage"]) == (1, "update")
    assert [(finding["parameter"], finding["step"]) for finding in result["findings"]] == [
        ("layers.0.w2.weight", 3)
    ]
    promised = (FROZEN / "interface.txt").read_text().splitlines()
    assert {f"json diff.{key}" for key in result} == {
        line for line in promised if line.startswith("json diff.") and line.count(".") == 1
    }


def test_a_recording_does_not_differ_from_itself(arms, capsys):
    assert main(["diff", "--records", str(arms[0]), str(arms[0])]) == 0
    assert "no findings" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--reruns a", "--records A B"),
        ("--records a b arm=tp2", "Leave them out"),
        ("--records a b --reruns b", "own yardstick"),
        ("--records a missing", "not a recording"),
    ],
)
def test_wrong_arguments_are_refused(arms, monkeypatch, capsys, words, message):
    monkeypatch.chdir(arms[0].parent)
    assert main(["diff", *words.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[4096, 8192, 0, 8192]", "[4097, 8192, 0, 8192]", r"do not cover layers\.0\.wq\.weight"),
        ("[4096, 8192, 0, 8192]", "[4095, 8191, 0, 8192]", "do not cover"),
        ('"summand": [0, 1]', '"summand": [1, 2]', "do not cover"),
        ('"shape": [1024, 8192]', '"shape": [512, 8192]', "cannot place"),
        ("layers.0.w2", "layers.0.w4", "do not cover"),
        ('"nudge": 0', '"nudge": 1', "several recordings"),
        ('"step": 3', '"step": 2', "rank 1 ended after 2 steps"),
        ('"format_version": 1', '"format_version": 3', "Upgrade twinrun"),
        ('"table": 0', '"table": 1', "damaged"),
        ('"place_of": [0,', '"place_of": [99,', "damaged"),
        ('"size": 16', '"size": "16"', "damaged"),
        ("}}}\n", "\n", "damaged"),
    ],
)
def test_a_rank_that_does_not_fit_is_refused(arms, old, new, message):
    edit(arms[1] / "rank-000001.jsonl", old, new)
    with pytest.raises(InputError, match=message):
        diff_records(*arms)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("rank-000000.jsonl", "lacks rank 0 of 2"),
        ("rank-000001.jsonl", "lacks rank 1"),
        ("rank-000001.f32", "missing"),
    ],
)
def test_a_missing_file_is_refused(arms, file, message):
    (arms[1] / file).unlink()
    with pytest.raises(InputError, match=message):
        diff_records(*arms)


@pytest.mark.parametrize(
    "spoil", [lambda old: old[:-4], lambda old: b"\0" * 8 + old[8:]], ids=["cut", "changed"]
)
def test_damaged_sketches_are_refused(arms, spoil):
    file = arms[1] / "rank-000001.f32"
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(InputError, match="damaged"):
        diff_records(*arms)


def test_recordings_of_different_models_are_refused(arms, tmp_path):
    with pytest.raises(InputError, match=r"layers\.1\..* is not trained in .*different models"):
        diff_records(arms[0], write(tmp_path / "deeper", layers=2))


def test_recordings_of_format_1_open_and_give_their_finding():
    result = diff_records(FROZEN / "recording-v1/old", FROZEN / "recording-v1/new")
    (finding,) = result.findings
    assert (finding.stage, finding.parameter) == ("update", "0.weight")
    assert finding.signature.startswith("same direction, 2.00x")
    assert [stage.stage for stage in result.stages] == ["init", "batch", "gradient", "clip", "update"]


def test_recordings_of_format_2_open_and_give_their_finding():
    result = diff_records(FROZEN / "recording-v2/old", FROZEN / "recording-v2/new")
    assert [(finding.stage, finding.parameter) for finding in result.findings] == [("forward", "1")]
    assert "the facts of 3" in result.method
    assert audit_records(FROZEN / "recording-v2/old").findings == []


@pytest.mark.parametrize(
    ("old", "new"), [('"given":[', '"given":["x",'), ('"optimizer":0,', ""), ("}\n", "\n")]
)
def test_damaged_facts_are_refused(tmp_path, old, new):
    folder = shutil.copytree(FROZEN / "recording-v2/old", tmp_path / "copy")
    edit(folder / "facts-000000-1.jsonl", old, new)
    with pytest.raises(InputError, match="damaged"):
        audit_records(folder)
