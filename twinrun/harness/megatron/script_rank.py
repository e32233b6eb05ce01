"""One CPU rank of a run with `trainer=megatron`. On GPUs the script is a plain command instead."""

from pathlib import Path
from typing import Any

from twinrun.formats.spec import Flags, RunSpec
from twinrun.harness.megatron import cpu_pretrain, script
from twinrun.harness.megatron.ranks import join_ranks


def train(spec: dict[str, Any], rendezvous: str, flags: Flags, cache: str) -> None:
    run = RunSpec.from_json(spec)
    assert run.script
    cpu_pretrain.adapt()
    cpu_pretrain.supply_dataset_helpers(Path(cache))
    join_ranks(run, rendezvous)
    script.train(run.script.path, flags, pad_for_alignment=run.pad_for_alignment)
