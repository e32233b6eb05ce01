"""Find, and fingerprint, what a Megatron script reads: its own code, its data and a checkpoint."""

import ast
import importlib.resources
import json
import os
from collections.abc import Iterator
from pathlib import Path

from twinrun.configs.schema import Code
from twinrun.errors import InputError
from twinrun.formats.spec import Flags, RunSpec, Scalar, Source, digest_of, file_digest, sampled_digest
from twinrun.frameworks import revisions
from twinrun.frameworks.megatron.attempts import checkpoints

DATASET_FLAGS = ("data-path", "train-data-path", "valid-data-path", "test-data-path")
FILE_FLAGS = ("data-args-path", "per-split-data-args-path", "vocab-file", "merge-file")
BUNDLED_SCRIPT = "twinrun's own pretrain_gpt.py"

_CACHE_FLAGS = ("data-cache-path", "object-storage-cache-path")


def script(named: str | None, code: Code) -> Source:
    """Return the named script, else the checkout's `pretrain_gpt.py`, else ours: a release has none."""
    if named is None and code.path is None:
        ours = Path(str(importlib.resources.files("twinrun"))) / "harness/megatron/scripts/pretrain_gpt.py"
        return Source(name=BUNDLED_SCRIPT, path=str(ours), digest=file_digest(ours))
    file = Path(named or f"{code.path}/pretrain_gpt.py").expanduser().resolve()
    if not file.is_file():
        raise InputError(f"There is no training script at {file}. Name yours with trainer.script=FILE.")
    digests = {str(path.relative_to(file.parent)): file_digest(path) for path in script_files(file)}
    return Source(name=revisions.name_of(file), path=str(file), digest=digest_of(digests))


def script_files(file: Path) -> set[Path]:
    """Return a script, and the modules and packages beside it that it imports, other than Megatron."""
    found, unread = set(), [file]
    while unread:
        if (module := unread.pop()) in found:
            continue
        found.add(module)
        for name in set(_imported_packages(module)) - {"megatron"}:
            unread += [*file.parent.glob(f"{name}.py"), *(file.parent / name).rglob("*.py")]
    return found


def _imported_packages(module: Path) -> Iterator[str]:
    try:
        tree = ast.parse(module.read_bytes())
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{module} is not Python: {error}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def located(flags: Flags) -> tuple[Flags, dict[str, str]]:
    """Return the flags with absolute paths, and a digest for each of those paths."""
    digests: dict[str, str] = {}

    def locate(flag: str, value: Scalar) -> Scalar:
        path = Path(str(value)).expanduser().absolute()
        files = [Path(f"{path}.idx"), Path(f"{path}.bin")] if flag in DATASET_FLAGS else [path]
        if _is_weight(value) or "://" in str(value) or (flag == "tokenizer-model" and not path.exists()):
            return value
        if missing := [file for file in files if not file.exists()]:
            raise InputError(f"--{flag} needs {missing[0]}, which does not exist.")
        digests[str(path)] = digest_of([sampled_digest(file) for file in files])
        return str(path)

    absolute = dict(flags)
    for flag in flags.keys() & {*DATASET_FLAGS, *FILE_FLAGS, "tokenizer-model"}:
        value = flags[flag]
        absolute[flag] = (
            [locate(flag, item) for item in value] if isinstance(value, list) else locate(flag, value)
        )
    return absolute, digests


def named_files(run: RunSpec) -> dict[str, list[Path]]:
    """Map each flag that names any to the files that the run's id does not cover."""
    named = {}
    for flag, value in run.flags.items():
        words = [word for word in (value if isinstance(value, list) else [value]) if isinstance(word, str)]
        if flag in ("data-args-path", "per-split-data-args-path"):
            prefixes = [prefix for word in words for prefix in _blend(Path(word))]
            paths = [f"{prefix}.{suffix}" for prefix in prefixes for suffix in ("idx", "bin")]
        else:
            # A bare word such as `muon` is a choice, even if a file has that name.
            names_a_file = flag.endswith(("-path", "-file", "-cfg", "-config"))
            paths = [word for word in words if word not in run.inputs and (names_a_file or {*word} & {*"./"})]
        # Unlike Path's, this test takes a long text, such as a chat template, for no file.
        if files := [Path(path).absolute() for path in paths if os.path.isfile(path)]:  # noqa: PTH113
            named[flag] = files
    return named


def cache_folders(run: RunSpec) -> list[Path]:
    """List the folders in which the recipe has Megatron keep the indexes of its data."""
    return [Path(str(run.flags[flag])).absolute() for flag in _CACHE_FLAGS if flag in run.flags]


def _blend(file: Path) -> list[str]:
    """Return the datasets and weights in a file of words, or in a JSON object with a blend for each split."""
    text = file.read_text(encoding="utf-8", errors="replace") if file.is_file() else ""
    try:
        blends = json.loads(text).values()
    except (ValueError, AttributeError):
        return text.split()
    return [
        str(word) for blend in blends for word in (blend if isinstance(blend, list) else str(blend).split())
    ]


def branch(path: str) -> tuple[Source, int]:
    """Identify a folder of checkpoints, or one `iter_*` in it, and the step at which it was saved."""
    folder = Path(path).expanduser().resolve()
    step = checkpoints.saved_step(folder)
    if step is None and (number := folder.name.removeprefix("iter_")).isdecimal():
        folder, step = folder.parent, int(number)
    if (
        step is None
        or not checkpoints.of_step(folder, step).is_dir()
        or checkpoints.saved_step(folder) is None
    ):
        raise InputError(
            f"branch_from: {path} is no Megatron checkpoint. Name the folder that holds "
            "latest_checkpointed_iteration.txt, or one iter_* folder in it."
        )
    digest = sampled_digest(checkpoints.of_step(folder, step))
    return Source(name=f"{folder} at step {step}", path=str(folder), digest=digest), step


def _is_weight(value: Scalar) -> bool:
    try:
        float(value)
    except ValueError:
        return False
    return True
