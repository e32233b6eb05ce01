"""Count the parameters of an arm's whole model, and its FLOPs as Megatron does."""

import inspect
import math
import re
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.training import global_vars, training

from twinrun.formats.spec import RunSpec
from twinrun.harness.megatron import meta, weights
from twinrun.harness.megatron.layout import layouts
from twinrun.harness.megatron.training_state import TrainingState

_EXPERT = re.compile(r"\.experts\.")


def measure(spec: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a `ModelSize`, from the first rank of each pipeline stage."""
    run, ranks, parameters = RunSpec.from_json(spec), [0], 0
    for rank in ranks:
        with meta.rank_on_meta(run, rank) as state:
            if rank == 0:
                ranks += dist.get_process_group_ranks(parallel_state.get_pipeline_model_parallel_group())[1:]
                flops = _flops_per_sequence(state) / state.arguments.seq_length
            parameters += _parameters(state)
    return {"parameters": parameters, "flops_per_token": flops}


def _parameters(state: TrainingState) -> int:
    placed, expert_ranks = layouts(state.model), state.arguments.expert_model_parallel_size
    return sum(
        math.prod(placed[parameter].shape) * (expert_ranks if _EXPERT.search(name) else 1)
        for name, parameter in weights.named_parameters(state.model).items()
        if not weights.is_tied_copy(state.model, name)
    )


def _flops_per_sequence(state: TrainingState) -> float:
    count = training.num_floating_point_operations
    # Releases before 0.21 count from the arguments themselves.
    if "sequence_length" not in inspect.signature(count).parameters:
        return float(count(state.arguments, 1))
    return float(count(global_vars.get_run_config().model, 1, sequence_length=state.arguments.seq_length))
