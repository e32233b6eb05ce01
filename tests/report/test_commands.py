import json
import os
import subprocess
import sys

import pytest
from report_reading import read_reports
from sample_results import declare_experiment, finished_experiment, judged
from synthetic_runs import STEPS, arm, pct, write_csv

from twinrun.cli import main
from twinrun.errors import InputError
from twinrun.formats.stored_files import read_json, write_json
from twinrun.secrets import redacted
from twinrun.workflows.publish import publish
from twinrun.workflows.stored import find_experiment

SECRET = "correct-horse-battery-staple"


def compare_words(folder):
    baseline, candidate = arm("a", steps=STEPS[:40]), arm("b", pct(0.3), steps=STEPS[:40])
    return ["compare", "-a", *write_csv(folder, baseline), "-b", *write_csv(folder, candidate)]


def test_compare_writes_a_report_whose_command_gives_it_again(tmp_path, capsys):
    folder = tmp_path / "new" / "report"
    flags = ["--window", "10:40", "--paired", "--require", "equivalent"]
    assert main([*compare_words(tmp_path), *flags, "--report", str(folder), "--json"]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert sorted(path.name for path in folder.iterdir()) == [
        "report.html",
        "report.md",
        "report.png",
        "result.json",
    ]
    assert all("+0.3000 %" in text for text in read_reports(folder)[1:])
    result = read_json(folder / "result.json")
    assert result["comparisons"][0].pop("curves")
    assert result["comparisons"] == printed["comparisons"]
    main([*result["command"][1:], "--json"])
    assert json.loads(capsys.readouterr().out) == printed


def test_a_secret_of_the_environment_stays_out_of_a_report(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", SECRET)
    logs = tmp_path / f"logs-{SECRET}"
    logs.mkdir()
    assert main([*compare_words(logs), "--report", str(tmp_path / "report")]) == 0
    assert not any(SECRET.encode() in path.read_bytes() for path in (tmp_path / "report").iterdir())
    assert "logs-***" in read_reports(tmp_path / "report")[1]


def test_folders_and_short_words_are_no_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("PWD", str(tmp_path))
    monkeypatch.setenv("MY_PASSWORD", "worse")
    content = {"verdict": "worse", "command": [str(tmp_path)], "delta": 1.5}
    assert redacted(content) == content
    assert redacted(["https://me:pass@host/log"]) == ["https://***@host/log"]


def test_compare_without_a_report_loads_no_drawing_and_no_wandb(tmp_path):
    script = "import sys; from twinrun.cli import main; main(sys.argv[1:]); print(list(sys.modules))"
    command = [sys.executable, "-c", script, *compare_words(tmp_path)]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    assert "delta over training" in printed
    assert not any(f"'{name}'" in printed for name in ("matplotlib", "jinja2", "wandb"))


def test_a_closed_pipe_does_not_cost_the_report(tmp_path):
    command = [sys.executable, "-m", "twinrun", *compare_words(tmp_path), "--report", tmp_path / "report"]
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as closed:
        ended = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, text=True, timeout=120)
    assert "Traceback" not in ended.stderr
    assert (tmp_path / "report/report.html").is_file()


def test_a_report_needs_a_folder_of_its_own(tmp_path, capsys):
    _, experiment = declare_experiment(tmp_path / "out")
    for folder, words in ((tmp_path / "a0.csv", "needs a folder"), (experiment.path, "an experiment's own")):
        assert main([*compare_words(tmp_path), "--report", str(folder)]) == 2
        assert words in capsys.readouterr().err


@pytest.mark.parametrize("name", ["report.md", "result.json", "report.html", "report.png"])
def test_a_users_own_file_is_not_replaced(tmp_path, capsys, name):
    (tmp_path / name).write_text('{"mine": 1}')
    assert main([*compare_words(tmp_path), "--report", str(tmp_path)]) == 2
    assert f"would replace {tmp_path / name}" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == '{"mine": 1}'


def test_an_earlier_report_is_replaced_unless_the_user_rewrote_it(tmp_path):
    words = [*compare_words(tmp_path), "--report", str(tmp_path)]
    assert main(words) == main(words) == 0
    (tmp_path / "report.md").write_text("My own notes")
    assert main(words) == 2


def test_an_experiments_report_is_drawn_again_only_when_its_result_changes(tmp_path):
    experiment, folder = finished_experiment(tmp_path)

    def publish_again():
        publish(folder, judged(experiment, folder))
        return (folder.path / "report.html").stat().st_mtime_ns

    assert publish_again() == publish_again()
    assert "Audit" not in read_reports(folder.path)[1]
    finding = {"parameter": "linear_qkv.weight", "rule": "split", "baseline": "3 parts", "candidate": "whole"}
    audit = {"baseline": "tp1", "candidate": "gtp64", "parameters_compared": 1}
    audit |= {"findings": [finding | {"parameters": []}], "notes": [], "records": [], "not_checked": []}
    write_json(folder.audit, {"comparisons": {"before": audit}})
    publish_again()
    for text in read_reports(folder.path)[1:]:
        assert "gtp64 is worse than tp1: +1.0000 %" in text
        assert "linear_qkv.weight split 3 parts whole" in text
        assert "megatron megatron-0.19.2 megatron-0.21.0" in text
        assert "twinrun launch arm=gtp64" in text and "torch 2.14.1" in text


def test_report_takes_the_verdict_that_a_launch_did_not_reach(tmp_path, capsys):
    _, folder = finished_experiment(tmp_path)
    assert main(["report", str(tmp_path)]) == 0
    assert str(folder.path / "report.html") in capsys.readouterr().out
    assert "+1.0000 %" in read_reports(folder.path)[2]


@pytest.mark.parametrize(
    "content", ["{", '{"format_version": 1}', '{"format_version": 1, "comparisons": [{}]}']
)
def test_a_damaged_result_is_one_error(content, tmp_path, capsys):
    (tmp_path / "result.json").write_text(content)
    assert main(["report", str(tmp_path)]) == 2
    [error] = capsys.readouterr().err.splitlines()
    assert "result.json" in error


def test_an_experiment_is_found_only_where_there_is_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="no experiment"):
        find_experiment(None)
    _, folder = declare_experiment(tmp_path / "outputs")
    for given in (None, "outputs", "outputs/experiments", str(folder.path)):
        assert find_experiment(given) == folder
    (folder.path.parent / "other").mkdir()
    (folder.path.parent / "other" / "experiment.json").touch()
    with pytest.raises(InputError, match="holds 2 experiments"):
        find_experiment("outputs")
