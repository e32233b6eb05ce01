"""Run Megatron without a GPU. No adaptation here, or in its two helpers, touches an update rule."""

import contextlib
import importlib.util
import queue
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from twinrun.harness.megatron import cpu_gtp, cpu_torch
from twinrun.harness.megatron.patching import replace, returning, wrap


def adapt() -> None:
    cpu_torch.adapt()
    # A user's own Megatron may be older than GTP.
    if importlib.util.find_spec("megatron.core.tensor_parallel.gtp_api"):
        cpu_gtp.adapt()
    _share_the_cpu_generator()
    _bypass_the_rope_cache()
    _queue_checkpoint_results_in_process()
    for step in ("newton_schulz_step", "batched_newton_schulz_step"):
        wrap("emerging_optimizers.orthogonalized_optimizers.muon_utils", step, _with_wide_matmuls)


def _share_the_cpu_generator() -> None:
    from megatron.core.tensor_parallel import random

    replace(random.CudaRNGStatesTracker, "fork", lambda *_, **__: contextlib.nullcontext())
    replace(random, "_set_cuda_rng_state", returning())


def _bypass_the_rope_cache() -> None:
    from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding

    # From 0.21, the cache's key is a CUDA device.
    if hasattr(RotaryEmbedding, "_get_cached_emb"):
        RotaryEmbedding._get_cached_emb = lambda rope, length, offset, *_: rope._get_emb_and_scale(
            length, offset
        )


def _queue_checkpoint_results_in_process() -> None:
    # Before 0.21, Megatron starts a manager process for this queue, which imports everything again.
    writer = "megatron.core.dist_checkpointing.strategies.filesystem_async"
    if importlib.util.find_spec(writer):
        replace(writer, "get_write_results_queue", queue.Queue)


class _WideMatmuls(TorchFunctionMode):
    """Multiply bf16 in fp32 and round the result, as a GPU's accumulator does.

    A CPU without bf16 instructions is otherwise about eight times slower a step.
    """

    _MATMULS = frozenset({torch.Tensor.matmul, torch.Tensor.__matmul__, torch.addmm, torch.baddbmm})

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in self._MATMULS and args[0].dtype == torch.bfloat16:
            return func(*(matrix.float() for matrix in args), **(kwargs or {})).bfloat16()
        return func(*args, **(kwargs or {}))


def _with_wide_matmuls(step: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def widened(*arguments: Any, **options: Any) -> torch.Tensor:
        with _WideMatmuls():
            return step(*arguments, **options)

    return widened
