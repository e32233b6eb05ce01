import copy
import dataclasses
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console
from sample_results import VERDICTS, comparison, finished_experiment, stored
from synthetic_runs import STEPS, run

from twinrun import InputError, compare
from twinrun.analysis.comparing.contrast import contrast
from twinrun.cli import main
from twinrun.formats.results import Result
from twinrun.formats.store import RunFolder
from twinrun.formats.stored_files import as_json
from twinrun.report.documents import markdown
from twinrun.report.terminal import print_result
from twinrun.workflows.verdict import judge

FROZEN = Path(__file__).parents[1] / "frozen" / "v1"


def test_a_result_is_loaded_as_it_was_saved(tmp_path):
    family = [comparison(verdict, name=verdict) for verdict in VERDICTS]
    single = compare([run("a")], [run("b", 0.1)], floor="public")
    result = stored([*family, single], [contrast(family[0], other, name="gap") for other in family[1:]])
    result.save(tmp_path / "result.json")
    loaded = Result.load(tmp_path / "result.json")
    assert loaded == result
    assert json.dumps(as_json(loaded)) == json.dumps(as_json(result))


def test_judging_writes_nothing_and_only_an_experiment_has_arms_and_an_audit(tmp_path):
    experiment, folder = finished_experiment(tmp_path)
    [launched] = as_json(judge(experiment, folder).result)["comparisons"]
    [compared] = as_json(stored([comparison("worse")]))["comparisons"]
    assert not folder.result.exists()
    assert launched.keys() - compared.keys() == {"arms", "audit"}
    assert launched["baseline"][0].keys() - compared["baseline"][0].keys() == {"id"}


def test_a_shared_baseline_is_read_once(tmp_path, monkeypatch):
    experiment, folder = finished_experiment(tmp_path)
    [planned], opened, metrics = experiment.comparisons, [], RunFolder.metrics
    twice = dataclasses.replace(experiment, comparisons=[planned, dataclasses.replace(planned, name="again")])
    monkeypatch.setattr(RunFolder, "metrics", lambda run: opened.append(run.path.name) or metrics(run))
    assert [member.name for member in judge(twice, folder).result.comparisons] == ["before", "again"]
    assert sorted(opened) == sorted(run.id for run in experiment.runs())


def test_a_renderers_fault_is_not_blamed_on_the_file(tmp_path, monkeypatch, capsys):
    stored([comparison("worse")]).save(tmp_path / "result.json")
    monkeypatch.setattr("twinrun.report.drawing.figures.main_figure", lambda result: {}["missing"])
    assert main(["report", str(tmp_path)]) == 4
    assert "a fault in twinrun" in capsys.readouterr().err


def test_a_stored_result_is_drawn_without_scipy(tmp_path):
    (tmp_path / "result.json").write_bytes((FROZEN / "result.json").read_bytes())
    script = "import sys, twinrun.cli; sys.exit(twinrun.cli.main(['report', '.']) or 'scipy' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, timeout=120, check=True)


def places(content, path=()):
    """The path to each value, with only the first item of each list."""
    if isinstance(content, dict | list):
        for key in content if isinstance(content, dict) else range(len(content))[:1]:
            yield (*path, key)
            yield from places(content[key], (*path, key))


@pytest.mark.slow
@pytest.mark.parametrize("odd", [None, 0, -1, [], 10**400, float("nan")], ids=lambda odd: str(odd)[:4])
def test_whatever_value_is_damaged_a_result_is_refused_or_shown(tmp_path, odd):
    steps = STEPS[:6]
    single = compare([run("a", steps=steps)], [run("b", 0.1, steps=steps)], floor="public")
    whole, refused = {"format_version": 1, **as_json(stored([single]))}, 0
    for *parents, key in places(whole):
        holder = damaged = copy.deepcopy(whole)
        for parent in parents:
            holder = holder[parent]
        holder[key] = odd
        (tmp_path / "result.json").write_text(json.dumps(damaged))
        try:
            result = Result.load(tmp_path / "result.json")
        except InputError as error:
            assert "result.json" in str(error)
            refused += 1
        else:
            print_result(result, Console(file=io.StringIO(), width=80))
            markdown.render(result, "report.png")
    assert refused
