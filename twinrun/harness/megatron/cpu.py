"""Run Megatron without a GPU. No adaptation here, or in its helpers, touches an update rule."""

import contextlib
import importlib.util
import logging
import queue
from typing import Any

import torch

from twinrun.harness.cpu import packages, wide_matmuls
from twinrun.harness.megatron import cpu_gtp, cpu_torch
from twinrun.harness.patching import replace, returning, wrap


def adapt(*, stand_in: bool) -> None:
    """Patch Megatron and torch to train on a CPU.

    `stand_in` gives Megatron a Transformer Engine. Otherwise it finds none, and uses its own layers.
    """
    packages.hide_gpu_packages()
    cpu_torch.adapt()
    if stand_in:
        packages.install_stand_ins()
        _keep_random_streams_on_the_cpu()
    else:
        _share_the_cpu_generator()
        # A user's own Megatron may be older than GTP.
        if importlib.util.find_spec("megatron.core.tensor_parallel.gtp_api"):
            cpu_gtp.adapt()
    _bypass_the_rope_cache()
    _queue_checkpoint_results_in_process()
    # Megatron reads its own source for the flags' help texts, which is most of a small model's set-up.
    factory = importlib.import_module("megatron.training.argument_utils").ArgumentGroupFactory
    replace(factory, "_get_field_docstrings", returning({}))
    if importlib.util.find_spec("emerging_optimizers"):
        for step in ("newton_schulz_step", "batched_newton_schulz_step"):
            wrap("emerging_optimizers.orthogonalized_optimizers.muon_utils", step, wide_matmuls.widened)


def _keep_random_streams_on_the_cpu() -> None:
    """Have Megatron's CUDA random streams use the CPU's generator.

    Each rank draws its own experts, Mamba heads and dropout masks from Megatron's named streams.
    """
    from megatron.core.tensor_parallel import random

    for owner in (torch.cuda, torch.cuda.random):
        replace(owner, "get_rng_state", lambda *_, **__: torch.get_rng_state())
    replace(torch.cuda, "manual_seed", torch.default_generator.manual_seed)
    replace(random, "_set_cuda_rng_state", lambda state, *_, **__: torch.set_rng_state(state))
    logging.getLogger(random.__name__).addFilter(lambda record: "CPU RNG state" not in record.getMessage())


def _share_the_cpu_generator() -> None:
    from megatron.core.tensor_parallel import random

    replace(random.CudaRNGStatesTracker, "fork", lambda *_, **__: contextlib.nullcontext())
    replace(random, "_set_cuda_rng_state", returning())


def _bypass_the_rope_cache() -> None:
    from megatron.core.models.common.embeddings import rotary_pos_embedding as rotary

    def uncached(rope: Any, length: int, offset: int, is_packed: bool, group: Any) -> tuple[Any, Any]:
        angles, scale = rope._get_emb_and_scale(length, offset)
        group = rope.cp_group if group is None else group
        is_cut = group is not None and group.size() > 1 and not is_packed
        return (rotary.get_pos_emb_on_this_cp_rank(angles, 0, group) if is_cut else angles), scale

    # From 0.21, the cache's key is a CUDA device.
    if hasattr(rotary.RotaryEmbedding, "_get_cached_emb"):
        rotary.RotaryEmbedding._get_cached_emb = uncached


def _queue_checkpoint_results_in_process() -> None:
    # Before 0.21, Megatron starts a manager process for this queue, which imports everything again.
    writer = "megatron.core.dist_checkpointing.strategies.filesystem_async"
    if importlib.util.find_spec(writer):
        is_public = hasattr(importlib.import_module(writer), "get_write_results_queue")
        replace(writer, "get_write_results_queue" if is_public else "_get_write_results_queue", queue.Queue)
