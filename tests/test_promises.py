"""What is public stays, and what was stored still opens."""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import json
import shutil
from importlib.resources import files
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from synthetic_runs import arm, write_csv

import twinrun
from twinrun.cli import COMMANDS, main
from twinrun.cli._experiment_dir import find_experiment
from twinrun.cli._publish import stored_result
from twinrun.configs.schema import Config

FROZEN = Path(__file__).parent / "frozen"
INTERFACE = FROZEN / "interface.txt"
STORED = sorted(str(path.relative_to(FROZEN / "v1/out")) for path in (FROZEN / "v1/out").rglob("*.json*"))
# The keys of these mappings are the user's own.
OPEN_MAPPINGS = {"flags", "env", "versions"}
PROMISED_MEMBERS = {
    "Run": ["from_arrays", "name", "metric", "steps", "values", "warnings"],
    "Floor": ["load", "save", "sd_pct", "df"],
    "Comparison": ["name", "metric", "verdict", "reason", "delta_pct", "ci_pct", "warnings", "meets"],
}


def python_names():
    for name in twinrun.__all__:
        public = getattr(twinrun, name)
        members = {f"{name}.{each}": getattr(public, each, None) for each in PROMISED_MEMBERS.get(name, [])}
        fields = {f"{name}.{each}" for each in getattr(public, "__dataclass_fields__", ())}
        for label, member in {name: public, **members}.items():
            if member is not None or label in fields:
                yield f"python {label}"
            if inspect.isroutine(member):
                for place, each in enumerate(inspect.signature(member).parameters.values()):
                    position = "" if each.kind is each.KEYWORD_ONLY else f"{place}: "
                    yield f"python {label}({position}{each.name})"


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
    for path in Path(str(files("twinrun.configs"))).glob("*/*.yaml"):
        yield f"config {path.parent.name}={path.stem}"


def json_keys(content, path):
    if isinstance(content, list):
        for item in content:
            yield from json_keys(item, f"{path}[]")
    elif isinstance(content, dict):
        for key, value in content.items():
            yield f"json {path}.{key}"
            if key not in OPEN_MAPPINGS:
                yield from json_keys(value, f"{path}.{key}")


def printed_keys(folder, capsys):
    old, new = (write_csv(folder, runs) for runs in (arm("old", runs=4), arm("new", 0.01)))
    for words in (
        ["compare", "-a", *old, "-b", *new],
        ["read", old[0]],
        ["plan", "--sd", "0.05", "--effect", "0.2"],
        ["calibrate", *old],
    ):
        assert main([*map(str, words), "--json"]) == 0
        yield from json_keys(json.loads(capsys.readouterr().out), words[0])


def test_the_public_interface_is_the_frozen_one(tmp_path, capsys, launch):
    faulty = launch("arm=gtp2", "code=megatron-0.19.2", "steps=4", "replicates=2", "+flags.num-layers=1")
    current = {
        *(*python_names(), *flags(), *config_keys(), *config_choices()),
        *(*printed_keys(tmp_path, capsys), *json_keys(faulty.result, "result")),
    }
    (tmp_path / INTERFACE.name).write_text("".join(f"{line}\n" for line in sorted(current)))
    promised = set(INTERFACE.read_text().splitlines())
    assert sorted(promised - current) == [], "These were promised to users."
    assert sorted(current - promised) == [], (
        f"If these are meant to be public for good, add them to {INTERFACE}."
    )


@pytest.fixture
def out(tmp_path):
    return shutil.copytree(FROZEN / "v1/out", tmp_path / "out")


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


@pytest.mark.parametrize("name", STORED)
def test_a_file_of_a_newer_format_is_refused_by_name(out, capsys, name):
    (out / name).write_text((out / name).read_text().replace('"format_version": 1', '"format_version": 2', 1))
    assert main(["report", str(out)]) == 2
    assert f"{name} has format version 2" in capsys.readouterr().err


def damaged(content, choices):
    """JSON with one value replaced or removed."""
    keys = list(content) if isinstance(content, dict) else range(len(content))
    key = choices.draw(st.sampled_from(keys))
    if isinstance(content[key], dict | list) and content[key] and choices.draw(st.integers(0, 4)):
        damaged(content[key], choices)
    elif choices.draw(st.booleans()):
        del content[key]
    else:
        content[key] = choices.draw(st.sampled_from([None, "x", -1, 1e99, [], {}, [1], True]))
    return content


@settings(derandomize=True, max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(STORED), st.data())
def test_a_damaged_stored_file_gives_a_result_or_exit_status_2(tmp_path_factory, capsys, name, choices):
    out = shutil.copytree(FROZEN / "v1/out", tmp_path_factory.mktemp("damaged") / "out")
    text = (out / name).read_text()
    if choices.draw(st.integers(0, 5)) == 0:
        text = text[: choices.draw(st.integers(0, len(text)))]
    elif name.endswith(".jsonl"):
        text = "".join(
            f"{json.dumps(row)}\n" for row in damaged(list(map(json.loads, text.splitlines())), choices)
        )
    else:
        text = json.dumps(damaged(json.loads(text), choices))
    (out / name).write_text(text)
    assert main(["status", str(out)]) in (0, 2), capsys.readouterr().err
    with contextlib.suppress(twinrun.InputError):
        stored_result(find_experiment(str(out)))
