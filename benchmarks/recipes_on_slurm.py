"""`init`, then `launch cluster=slurm dry_run=true` with a container, on the recipes of Megatron-LM.

MEGATRON_LM names the checkout. Each recipe is compared with itself, on the fewest ranks that hold its layout.
Empty files stand for the data and the tokenizer that it leaves open. The launches share their workers, and
skip the audit, which never stops a launch on GPUs. Arguments choose the recipes whose names hold one of them.
"""

import contextlib
import io
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import yaml
from _recipes import checkout, overrides_after_init, recipes

from twinrun.cli import main
from twinrun.errors import TwinrunError
from twinrun.processes.workers import Workers
from twinrun.workflows import experiment

ON_SLURM = ("cluster=slurm", "cluster.gpus_per_node=8", "cluster.container.image=pytorch", "dry_run=true")
CHOSEN = {"seed": 1, "tokenizer-type": "HuggingFaceTokenizer"}
LONGEST_REASON = 300


def open_values(config: Path, scratch: Path) -> Iterator[str]:
    for flag, value in yaml.safe_load(config.read_text())["model"]["flags"].items():
        if value == "???" and flag in CHOSEN:
            yield f"model.flags.{flag}={CHOSEN[flag]}"
        elif value == "???" and flag.endswith(("-path", "-file", "-model", "-dir", "-cfg", "-load")):
            yield f"model.flags.{flag}={scratch}/{'cache' if 'cache' in flag else 'empty'}"


def refusal(name: str, file: Path, megatron: Path, scratch: Path) -> str | None:
    try:
        model, arm, _, code = overrides_after_init(name, file, scratch, megatron)
    except TwinrunError as error:
        return f"init: {error}"
    values = open_values(scratch / "model" / f"{model.partition('=')[2]}.yaml", scratch)
    words = [model, arm, "baseline=recipe", code, *values, *ON_SLURM, "replicates=1", f"out={scratch}/out"]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors := io.StringIO()):
        status = main(["launch", "--config-dir", str(scratch), *words])
    return errors.getvalue().strip() if status else None


def launch_all(megatron: Path, scratch: Path, parts: list[str]) -> None:
    chosen = {name: file for name, file in recipes(megatron).items() if any(part in name for part in parts)}
    for suffix in ("", ".idx", ".bin"):
        (scratch / f"empty{suffix}").touch()
    started, passed = time.perf_counter(), 0
    with (
        Workers() as workers,
        mock.patch.multiple(
            experiment, started=lambda _: contextlib.nullcontext(workers), audits_before_launch=lambda *_: {}
        ),
    ):
        for name, file in chosen.items():
            if (reason := refusal(name, file, megatron, scratch)) is None:
                passed += 1
            else:
                print(f"{name}: {reason[:LONGEST_REASON]}", flush=True)
    print(f"{passed} of {len(chosen)} recipes passed the dry run, in {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        launch_all(checkout(), Path(folder), sys.argv[1:] or [""])
