"""`twinrun init`: turn a job script or a Megatron log into a model config."""

import argparse
import itertools
import re
import shlex
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from rich.console import Console

from twinrun.analysis.readers.files import LogFile
from twinrun.analysis.terminal import print_line, print_warnings
from twinrun.analysis.wording import plural
from twinrun.errors import InputError
from twinrun.launch.compose import compose
from twinrun.launch.flags import OWNED
from twinrun.launch.plan import first_runs
from twinrun.launch.recipe.config import Recipe
from twinrun.launch.recipe.job_script import read_job_script
from twinrun.launch.recipe.shell_words import MOST_CHARACTERS, UNKNOWN
from twinrun.launch.workers import Workers
from twinrun.megatron_output import parse_arguments
from twinrun.secrets import without_secrets
from twinrun.spec import SHARDS
from twinrun.stored_files import write_whole

_LOG_HEAD_BLOCKS = 64
_RESOLVE_SECONDS = 600
_LAYOUT_FLAGS = ("tensor-model-parallel-size", SHARDS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--from-args", type=Path, metavar="FILE", help="a job script; it is read, never run")
    source.add_argument("--from-log", type=Path, metavar="FILE", help="a log with Megatron's arguments in it")
    parser.add_argument("--name", required=True, help="the config's name, for model=NAME")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="writes DIR/model/NAME.yaml")


def run(arguments: argparse.Namespace) -> int:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_.-]*", arguments.name):
        raise InputError("--name must begin with a letter, and hold only letters, digits, `_`, `.` and `-`.")
    if Path(str(files("twinrun.configs") / "model" / f"{arguments.name}.yaml")).exists():
        raise InputError(f"twinrun has a model of its own named {arguments.name}. Choose another --name.")
    recipe, script = Recipe(), None
    warnings: list[str] = []
    if arguments.from_log:
        warnings += _read_log(arguments.from_log, recipe)
    else:
        script = _read_job_script(arguments.from_args, recipe)
    if "global-batch-size" not in recipe.flags:
        warnings.append("No global batch size is given, so launch will ask for +flags.global-batch-size=N.")

    config: Path = arguments.out / "model" / f"{arguments.name}.yaml"
    if config.exists() and config.read_text(encoding="utf-8") != recipe.yaml():
        raise InputError(f"{config} exists, with other contents. Remove it, or choose another --name.")
    config.parent.mkdir(parents=True, exist_ok=True)
    write_whole(config, recipe.yaml().encode())

    console = Console()
    print_line(console, f"Wrote {config}, with {plural(len(recipe.flags), 'flag')}.")
    for reason, names in recipe.dropped.items():
        print_line(console, f"Dropped ({reason}): {', '.join(names)}")
    unresolved = [
        f"cannot resolve {name}, in: {'; '.join(places)}" for name, places in recipe.unresolved.items()
    ]
    print_warnings(console, [*unresolved, *warnings])
    command = ["twinrun", "launch", "--config-dir", str(arguments.out), f"model={arguments.name}"]
    print_line(console, f"Next: {shlex.join([*command, *_overrides(recipe, script)])}")
    return 0


def _read_job_script(path: Path, recipe: Recipe) -> str | None:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(MOST_CHARACTERS + 1)
    if len(text) > MOST_CHARACTERS or "\0" in text:
        raise InputError(f"{path} is no job script: it is binary, or over {MOST_CHARACTERS:,} characters.")
    try:
        job = read_job_script(text)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    recipe.add_flags(job.words)
    recipe.add_variables(job.exported)
    return job.script


def _read_log(path: Path, recipe: Recipe) -> list[str]:
    printed = parse_arguments("".join(itertools.islice(LogFile(path).blocks(), _LOG_HEAD_BLOCKS)))
    if "hidden_size" not in printed:
        raise InputError(f"{path} does not hold Megatron's arguments. Rank 0 prints them, at its start.")
    logged = without_secrets(printed)
    for name in printed.keys() - logged.keys():
        if printed[name] not in ("None", "False"):
            recipe.drop(name, "secrets")
    run, _ = first_runs(compose([]).shared)
    with Workers() as workers:
        request = {"logged": logged, "ignored_flags": list(OWNED)}
        found = workers.start(run, "twinrun.harness.megatron.dump:flags_of", request).result(_RESOLVE_SECONDS)
    recipe.add_flags(found["words"])
    for reason, key in (
        ("Megatron derives these", "derived"),
        (f"{run.code.name} has no such flags", "unknown"),
    ):
        for name in found[key]:
            recipe.drop(name, reason)
    return [f"with {run.code.name}, {mismatch}" for mismatch in found["unmatched"]]


def _overrides(recipe: Recipe, script: str | None) -> Iterator[str]:
    yield "arm=gtp2"
    if any(recipe.flags.get(flag, 1) != 1 for flag in _LAYOUT_FLAGS):
        yield "baseline=recipe"
    file = Path(UNKNOWN.sub("DIR", script or "pretrain_gpt.py"))
    if file.name != "pretrain_gpt.py":
        yield f"trainer.script={file}"
    if (file.parent / "megatron").is_dir():
        yield f"code.path={file.parent.resolve()}"
    elif file.name == "pretrain_gpt.py":
        yield "code.path=YOUR_MEGATRON_LM"
    yield from (f"model.flags.{name}=VALUE" for name in recipe.missing)
