"""Observe the update rule that an arm's own optimizer gives each parameter, without training."""

import contextlib
import inspect
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.num_microbatches_calculator import get_current_global_batch_size

from twinrun.formats.spec import RunSpec
from twinrun.harness.megatron import meta, weights
from twinrun.harness.megatron.arguments import described
from twinrun.harness.megatron.layout import layouts
from twinrun.harness.megatron.training_state import TrainingState
from twinrun.harness.step_trace import trace_step

Owners = dict[torch.Tensor, tuple[torch.optim.Optimizer, int]]

# The keys of a group that Megatron's schedule reads. An optimizer's own are in its `defaults`.
_SCHEDULED = ("max_lr", "min_lr", "lr_mult", "wd_mult", "start_wd", "end_wd")
_SCHEDULE = ("lr_warmup_steps", "lr_decay_steps", "lr_decay_style", "wd_incr_style")
# These choose a kernel, or are seen in the step itself.
_NOT_RULES = ("foreach", "fused", "capturable", "differentiable", "fp32_matmul_prec")


def observe(spec: dict[str, Any], fused_names: bool = False) -> dict[str, Any]:
    """Return the update rules on each pipeline stage's first rank, and what Megatron logged on the way."""
    run = RunSpec.from_json(spec)
    rules: dict[str, Any] = {}
    ranks = [0]
    with meta.fallback_records() as records:
        for rank in ranks:
            with _owners() as owners, meta.rank_on_meta(run, rank) as trainer:
                if rank == 0:
                    stages = parallel_state.get_pipeline_model_parallel_group()
                    ranks += dist.get_process_group_ranks(stages)[1:]
                first_batch = get_current_global_batch_size()
                rules.update(_rules(trainer, owners, fused_names))
    arguments = trainer.arguments
    return {
        "parameters": rules,
        "records": records,
        "expert_ranks": arguments.expert_model_parallel_size,
        "clip": arguments.clip_grad,
        "warm_up_samples": trainer.scheduler.lr_warmup_steps,
        "decay_samples": trainer.scheduler.lr_decay_steps,
        "tokens_per_step": first_batch * arguments.seq_length,
    }


@contextlib.contextmanager
def _owners() -> Iterator[Owners]:
    """Note the optimizer and group that each parameter is given to, before any of it goes to other ranks."""
    owners: Owners = {}
    add = torch.optim.Optimizer.add_param_group

    def noting(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> None:
        add(optimizer, group)
        owners.update(dict.fromkeys(group["params"], (optimizer, len(optimizer.param_groups) - 1)))

    with mock.patch.object(torch.optim.Optimizer, "add_param_group", noting):
        yield owners


def _rules(trainer: TrainingState, owners: Owners, fused_names: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    known: dict[str, dict[str, Any]] = {}
    placed = layouts(trainer.model)
    optimizers = {optimizer for optimizer, _ in owners.values()}
    updated = {held for inner in optimizers for group in inner.param_groups for held in group["params"]}
    for name, parameter in weights.named_parameters(trainer.model, fused_names=fused_names).items():
        if weights.is_tied_copy(trainer.model, name):
            continue
        layout = placed[parameter]
        rule = {"shape": layout.shape, "padding_rows": layout.padding_rows, "optimizer": None}
        if parameter in owners:
            optimizer, index = owners[parameter]
            held = _held(parameter, updated)
            # Repeated layers differ in nothing that an optimizer can read, so one step does for them all.
            kind = repr([re.sub(r"\d+", "", name), id(optimizer), index, held.shape, held.dtype, _tags(held)])
            if kind not in known:
                known[kind] = _rule(trainer, optimizer, optimizer.param_groups[index], held)
            rule.update(known[kind])
        yield name, rule


def _held(parameter: torch.Tensor, updated: set[torch.Tensor]) -> torch.Tensor:
    """Return the tensor that the optimizer updates, or a stand-in where other ranks hold some of it."""
    master = getattr(parameter, "main_param", None)
    held = parameter if master is None else master
    if held in updated and held.shape == parameter.shape:
        return held
    dtype = torch.float32 if master is None else master.dtype
    stand_in = torch.empty(parameter.shape, device="meta", dtype=dtype)
    vars(stand_in).update(vars(parameter))
    return stand_in


def _rule(
    trainer: TrainingState, optimizer: torch.optim.Optimizer, group: dict[str, Any], held: torch.Tensor
) -> dict[str, Any]:
    settings = {
        **_library_options(optimizer),
        **{key: group[key] for key in (*optimizer.defaults, *_SCHEDULED) if key in group},
        **{key: getattr(trainer.scheduler, key) for key in _SCHEDULE},
        "clip_grad": trainer.optimizer.config.clip_grad,
    }
    rule = {
        "optimizer": type(optimizer).__name__,
        "hyperparameters": {key: str(value) for key, value in settings.items() if key not in _NOT_RULES},
        "dtype": str(held.dtype).removeprefix("torch."),
    }
    try:
        return {**rule, **trace_step(optimizer, group, held)}
    except Exception as error:
        unobserved = {**rule, "unobserved": str(error) or type(error).__name__}
        # A view that does not fit its tensor has nothing to do with the lack of values here.
        is_real = isinstance(error, RuntimeError) and "is invalid for input of size" in str(error)
        return unobserved | ({"raises": described(error)} if is_real else {})


def _library_options(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return options such as `nesterov`. Megatron's own, such as `tp_mode`, count only by what they do."""
    libraries = [kind for kind in type(optimizer).__mro__ if not kind.__module__.startswith("megatron.")]
    names = {name for kind in libraries for name in inspect.signature(kind).parameters}
    return {
        name: value
        for name, value in sorted(vars(optimizer).items())
        if name in names and isinstance(value, bool | int | float | str)
    }


def _tags(tensor: torch.Tensor) -> dict[str, Any]:
    return {
        name: value for name, value in vars(tensor).items() if not name.startswith("_") and _is_plain(value)
    }


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str)
