"""Damaged stored files, windows and overrides get an answer or exit status 2. Logs and job scripts have
their own such tests, beside their readers."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from synthetic_runs import arm, write_csv

from twinrun import InputError, compare
from twinrun.cli import main
from twinrun.configs.compose import compose
from twinrun.formats.store import ExperimentFolder
from twinrun.launch.plan.experiment import Experiment, WandbProject
from twinrun.launch.plan.planner import plan
from twinrun.launch.slurm.records import ArmSettings
from twinrun.launch.wandb.outbox import Outbox
from twinrun.workflows.verdict import judge

FROZEN = Path(__file__).parent / "frozen/v1"
EXPERIMENT, RUN = "experiments/gtp2-muon-4a843856", "runs/42e7de5366825b0e"
ODD_VALUES = [None, "x", "", -1, 0, 0.5, 1e99, 10**400, [], {}, [1], {"x": 1}, True]
quick = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


def all_stored_files(folder):
    """An `out` with one file of every stored format, and two logs for the floor."""
    out = shutil.copytree(FROZEN / "out", folder / "out")
    slurm = shutil.copytree(FROZEN / "slurm", out / EXPERIMENT / "slurm")
    (slurm / "attempt-001.usage.json").rename(out / RUN / "attempt-001.usage.json")
    (out / RUN / "attempt-001.log").touch()
    submission = json.loads((slurm / "submission.json").read_text())
    submission["launched_at"] = Experiment.load(ExperimentFolder(out / EXPERIMENT)).launched_at
    (slurm / "submission.json").write_text(json.dumps(submission))
    shutil.copy(FROZEN / "result.json", out / EXPERIMENT)
    shutil.copy(FROZEN / "floor.json", out)
    write_csv(out, [*arm("old", runs=1), *arm("new", 0.01, runs=1)])
    outbox(out).note_sent("workspace", None)
    shutil.copy(FROZEN / "wandb-receipt.json", *out.glob("wandb/sent/*"))
    return out


def outbox(out):
    return Outbox(out, WandbProject(mode="online", project="p", entity="e"))


def command(*words):
    def run(out):
        status = main([str(out / word[1:]) if word.startswith("/") else word for word in words])
        assert status in (0, 2)
        if status:
            raise InputError

    return run


def verdict(out):
    folder = ExperimentFolder(out / EXPERIMENT)
    judge(Experiment.load(folder), folder)


status = command("status", f"/{EXPERIMENT}")
READERS = {
    f"{RUN}/manifest.json": [status, verdict],
    f"{RUN}/metrics-001.jsonl": [status, verdict, command("read", f"/{RUN}")],
    f"{RUN}/attempt-001.usage.json": [status],
    f"{EXPERIMENT}/experiment.json": [status, verdict],
    f"{EXPERIMENT}/audit.json": [verdict],
    f"{EXPERIMENT}/result.json": [status],
    f"{EXPERIMENT}/slurm/submission.json": [status],
    f"{EXPERIMENT}/slurm/stop.json": [status],
    f"{EXPERIMENT}/slurm/settings.json": [lambda out: ArmSettings.load(ExperimentFolder(out / EXPERIMENT))],
    "floor.json": [
        command("compare", "-a", "/old0.csv", "-b", "/new0.csv", "--floor", "/floor.json"),
        command("plan", "--floor", "/floor.json", "--effect", "0.1"),
    ],
    "wandb/sent/*.json": [lambda out: outbox(out).address("workspace")],
}


@pytest.mark.parametrize("name", READERS)
def test_a_file_of_a_newer_format_is_refused_by_name(tmp_path, capsys, name):
    out = all_stored_files(tmp_path)
    (file,), read = out.glob(name), READERS[name][-1]
    read(out)
    file.write_text(file.read_text().replace('"format_version": 1', '"format_version": 2', 1))
    with pytest.raises(InputError) as refusal:
        read(out)
    assert f"{file.name} has format version 2" in f"{refusal.value}{capsys.readouterr().err}"


def damage(file, choices):
    """Cut it off, or replace or remove one value."""
    text = file.read_text()
    if choices.draw(st.integers(0, 5)) == 0:
        file.write_text(text[: choices.draw(st.integers(0, len(text)))])
        return
    rows = content = list(map(json.loads, text.splitlines() if file.suffix == ".jsonl" else [text]))
    while True:
        key = choices.draw(
            st.sampled_from(list(content if isinstance(content, dict) else range(len(content))))
        )
        if not (isinstance(content[key], dict | list) and content[key] and choices.draw(st.integers(0, 9))):
            break
        content = content[key]
    if choices.draw(st.integers(0, 3)):
        content[key] = choices.draw(st.sampled_from(ODD_VALUES))
    else:
        del content[key]
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


@settings(quick, max_examples=150)
@given(st.sampled_from(list(READERS)), st.data())
def test_a_damaged_stored_file_gives_an_answer_or_an_input_error(tmp_path_factory, name, choices):
    out = all_stored_files(tmp_path_factory.mktemp("damaged"))
    damage(*out.glob(name), choices)
    for read in READERS[name]:
        with contextlib.suppress(InputError):
            read(out)


@pytest.mark.parametrize("words", [["status"], ["report"], ["sync", "--offline"]], ids=lambda words: words[0])
def test_a_result_that_lacks_its_parts_is_refused_by_name(tmp_path, capsys, words):
    out = all_stored_files(tmp_path)
    (out / EXPERIMENT / "result.json").write_text(
        '{"format_version": 1, "comparisons": [{}], "contrasts": []}'
    )
    assert main([*words, str(out)]) == 2
    assert "result.json is damaged" in capsys.readouterr().err


BOUNDS = st.text("0123456789.eE+-%KMBTkb ,_٣²", max_size=6) | st.sampled_from(
    ["50%", "4B", "1e308", "9" * 400]
)
ARMS = [arm(name, tokens=1e7 * arm("a")[0].steps) for name in "ab"]


@pytest.mark.filterwarnings("error")
@settings(quick, max_examples=300)
@given(st.tuples(BOUNDS, BOUNDS).map(":".join) | st.text(max_size=8))
def test_any_window_gives_a_verdict_or_an_error_that_quotes_it(window):
    try:
        assert compare(*ARMS, window=window).verdict
    except InputError as error:
        assert window in str(error) or repr(window) in str(error)


KEYS = st.sampled_from(
    [
        *("arm", "baseline", "code", "code.path", "data.path", "floor", "out", "steps", "margin"),
        *("replicates", "+flags.lr", "flags", "arm.env.X", "~arm", "cluster.nodes", "experiment", "hydra"),
        *("", "+"),
    ]
)
VALUES = st.text("01x-.,:'\"[]{}()$=\\ ~", max_size=5) | st.sampled_from(["null", "${arm}", "${x:y}"])
SOUND = {("steps", "10"), ("+flags.lr", "0.1"), ("arm.env.X", "x"), ("out", "a,b (1)")}
UNSOUND = {("steps", "-1"), ("arm", "x"), ("", "1")}


def with_examples(test):
    for key, value in sorted(SOUND | UNSOUND):
        test = example(key, value)(test)
    return test


@settings(quick, max_examples=25)
@with_examples
@given(KEYS, VALUES)
def test_any_override_gives_a_plan_or_an_input_error(key, value):
    try:
        assert plan(compose([f"{key}={value}"]), []).runs()
    except InputError as error:
        assert (key, value) not in SOUND and str(error)
    else:
        assert (key, value) not in UNSOUND
