"""The built wheel is the whole package, and works beside a user's own modules."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from synthetic_runs import arm, write_csv

ROOT = Path(__file__).parents[1]


def python(*words, **options):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=True, **options).stdout


def files_of(package):
    return {path.relative_to(package) for path in package.rglob("*") if "__pycache__" not in path.parts}


@pytest.mark.slow
def test_the_wheel_has_every_file_and_ignores_the_users_modules(tmp_path):
    installed, users_folder = tmp_path / "installed", tmp_path / "own"
    python("-m", "pip", "install", "--no-deps", "--no-compile", "--target", installed, ROOT)
    assert files_of(installed / "twinrun") == files_of(ROOT / "twinrun")
    assert {path.name for path in installed.iterdir() if path.suffix != ".dist-info"} == {"bin", "twinrun"}

    (users_folder / "configs").mkdir(parents=True)
    for module in ("analysis.py", "launch.py", "harness.py", "configs/__init__.py"):
        (users_folder / module).write_text("raise SystemExit('a module of the user was imported')")
    old, new = (write_csv(users_folder, runs) for runs in (arm("old"), arm("new", 0.01)))
    there = {"cwd": users_folder, "env": os.environ | {"PYTHONPATH": str(installed)}}
    assert python("-c", "import twinrun; print(twinrun.__file__)", **there).startswith(str(installed))
    printed = python("-m", "twinrun", "compare", "-a", *old, "-b", *new, "--report", "out", "--json", **there)
    assert json.loads(printed)["comparisons"][0]["verdict"] == "worse"
    assert (users_folder / "out/report.html").is_file()
