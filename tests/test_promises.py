"""What is public stays, and what was stored still opens."""

import argparse
import dataclasses
import importlib
import inspect
import json
import shutil
from importlib.resources import files
from pathlib import Path

import pytest
from synthetic_runs import arm, write_csv
from tensor_commands import command as command

import twinrun
from twinrun.cli import COMMANDS, main
from twinrun.configs.schema import Config
from twinrun.formats.bisection import CommitBisection
from twinrun.formats.check import Check
from twinrun.formats.results import EarlyStop, Result
from twinrun.formats.stored_files import as_json, read_as

FROZEN = Path(__file__).parent / "frozen"
INTERFACE = FROZEN / "interface.txt"
# The keys of these mappings are the user's own.
OPEN_MAPPINGS = {"flags", "env", "versions", "values", "commits", "packages"}
# These hold the JSON of another command.
NESTED = {"check.audit", "check.diff", "check.loss", "bisect.check"}
# These hold the names of tuned settings.
NESTED |= {"result.comparisons[].tuned.baseline", "result.comparisons[].tuned.candidate"}
TENSOR_KEYS = ("json audit.", "json diff.", "json newton-schulz.", "json check.", "json bisect.")
PROMISED_MEMBERS = {
    "Run": ["from_arrays", "name", "metric", "steps", "values", "warnings"],
    "Floor": ["load", "save", "sd_pct", "df"],
    "Comparison": ["name", "metric", "verdict", "reason", "delta_pct", "ci_pct", "warnings", "meets"],
}


def python_names():
    for name in twinrun.__all__:
        public = getattr(twinrun, name)
        members = {
            f"{name}.{attribute}": getattr(public, attribute, None)
            for attribute in PROMISED_MEMBERS.get(name, [])
        }
        fields = {f"{name}.{field}" for field in getattr(public, "__dataclass_fields__", ())}
        for label, member in {name: public, **members}.items():
            if member is not None or label in fields:
                yield f"python {label}"
            if inspect.isroutine(member):
                for place, parameter in enumerate(inspect.signature(member).parameters.values()):
                    position = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{place}: "
                    yield f"python {label}({position}{parameter.name})"


def flags():
    for name in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"twinrun.cli.{name.replace('-', '_')}").add_arguments(parser)
        yield f"command {name}"
        yield from (f"command {name} {flag}" for flag in parser._option_string_actions)


def config_keys(schema=Config, prefix=""):
    for field in dataclasses.fields(schema):
        yield f"config {prefix}{field.name}"
        if dataclasses.is_dataclass(field.type):
            yield from config_keys(field.type, f"{prefix}{field.name}.")


def config_choices():
    for path in Path(str(files("twinrun.configs"))).glob("*/**/*.yaml"):
        yield f"config {path.parent.name}={path.stem}"


def json_keys(content, path):
    if isinstance(content, list):
        for item in content:
            yield from json_keys(item, f"{path}[]")
    elif isinstance(content, dict):
        for key, value in content.items():
            yield f"json {path}.{key}"
            if key not in OPEN_MAPPINGS and f"{path}.{key}" not in NESTED:
                yield from json_keys(value, f"{path}.{key}")


def printed_keys(folder, capsys):
    old, new = (write_csv(folder, runs) for runs in (arm("old", runs=4), arm("new", 0.01)))
    for words in (
        ["compare", "-a", *old, "-b", *new],
        ["read", old[0]],
        ["plan", "--sd", "0.05", "--effect", "0.2"],
        ["calibrate", *old],
        ["track", folder / "history", old[0]],
    ):
        assert main([*map(str, words), "--json"]) == 0
        yield from json_keys(json.loads(capsys.readouterr().out), words[0])


def ablation_keys():
    result = as_json(Result.load(FROZEN / "ablation-result-v1.json"))
    of_ablation = {key: result["comparisons"][0][key] for key in ("size", "ablation", "tuned", "tuning")}
    return json_keys({"comparisons": [of_ablation], "trend": result["trend"], "other_trends": None}, "result")


def assert_frozen(current, tmp_path, *, of_tensors):
    (tmp_path / INTERFACE.name).write_text("".join(f"{line}\n" for line in sorted(current)))
    lines = INTERFACE.read_text().splitlines()
    promised = {line for line in lines if line.startswith(TENSOR_KEYS) == of_tensors}
    assert sorted(promised - current) == [], "These were promised to users."
    assert sorted(current - promised) == [], (
        f"If these are meant to be public for good, add them to {INTERFACE}."
    )


@pytest.mark.slow
def test_the_json_of_the_tensor_commands_is_the_frozen_one(tmp_path, command):
    faulty = ("arm=gtp8", "ranks=emulated", "code=megatron-0.19.2", "+flags.num-layers=1")
    commands = [("audit", *faulty), ("diff", *faulty), ("newton-schulz", "--rows", 8, 2, 2, "--columns", 4)]
    current = {key for words in commands for key in json_keys(command(*words, "--json").json, words[0])}
    out = f"out={tmp_path}"
    for words in (("check", *faulty, out), ("bisect", "--settings", *faulty, "+arm.env.A=1", out)):
        current |= {*json_keys(command(*words, "--json").json, words[0])}
    current |= {f"json bisect.{field.name}" for field in dataclasses.fields(CommitBisection)}
    assert_frozen(current, tmp_path, of_tensors=True)


def test_the_public_interface_is_the_frozen_one(tmp_path, capsys, launch):
    faulty = launch("arm=gtp2", "code=megatron-0.19.2", "steps=4", "replicates=2", "+flags.num-layers=1")
    stop = as_json(EarlyStop(step=1, last_step=4))
    current = {
        *json_keys({"stopped_early": stop}, "result.comparisons[]"),
        *ablation_keys(),
        *(*python_names(), *flags(), *config_keys(), *config_choices()),
        *(*printed_keys(tmp_path, capsys), *json_keys(faulty.result, "result")),
    }
    assert_frozen(current, tmp_path, of_tensors=False)


@pytest.fixture
def out(tmp_path):
    return shutil.copytree(FROZEN / "v1/out", tmp_path / "out")


def test_a_stored_trial_of_format_1_opens():
    stored = read_as(Check, FROZEN / "trial-v1.json")
    assert (stored.differs, stored.decided_by, len(stored.audit.findings)) == (True, "audit", 1)


def test_a_tuned_ablation_of_format_1_opens_and_is_drawn(tmp_path):
    shutil.copy(FROZEN / "ablation-result-v1.json", tmp_path / "result.json")
    assert main(["report", str(tmp_path)]) == 0
    for name in ("report.md", "report.html"):
        page = (tmp_path / name).read_text()
        assert "4 (1 added, 1 diverged)" in page and "The gap shrinks from 1 to 8" in page
    assert all(f'alt="{title}.' in page for title in ("Loss by compute", "Delta by size", "Tuning lr, 8"))


def test_a_run_folder_of_format_1_opens_whole(out):
    runs = {run.name: run for folder in (out / "runs").iterdir() for run in twinrun.read(folder)}
    assert sorted(runs) == ["gtp2-0", "gtp2-1", "tp1-0", "tp1-1"]
    assert runs["tp1-0"].steps.tolist() == [1, 2, 3, 4]
    assert runs["tp1-0"].tokens.tolist() == [512, 1024, 1536, 2048]
    assert runs["tp1-0"].values[-1] == 4.591540813446045


def test_an_experiment_of_format_1_opens_and_gives_its_verdict(out, capsys):
    assert main(["report", str(out)]) == main(["status", str(out)]) == 0
    (comparison,) = json.loads(next(out.rglob("result.json")).read_text())["comparisons"]
    assert (comparison["verdict"], comparison["delta_pct"]) == ("worse", pytest.approx(0.14474612))
    assert "linear_qkv" in comparison["audit"]["findings"][0]["parameter"]
