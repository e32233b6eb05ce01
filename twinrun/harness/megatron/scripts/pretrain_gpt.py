"""Pre-train a GPT with `megatron.training.pretrain()`, on mock data or Megatron's indexed datasets.

A megatron-core release has no training script, so `trainer=megatron` runs this one for it. It stands alone:
on GPUs, nothing else of twinrun is imported.
"""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.datasets import utils as dataset_utils
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron.core.enums import ModelType
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.core.tensor_parallel import generalized_tensor_parallelism as gtp
from megatron.training import get_args, get_tokenizer, global_vars, pretrain
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.utils import get_blend_and_blend_per_split


def datasets(sizes: list[int], vp_stage: int | None = None) -> Any:
    """Every rank reads its own batch, so none has to be broadcast."""
    arguments = get_args()
    blend, blend_per_split = get_blend_and_blend_per_split(arguments)
    config = GPTDatasetConfig(
        random_seed=arguments.seed,
        sequence_length=arguments.seq_length,
        blend=blend,
        blend_per_split=blend_per_split,
        split=arguments.split,
        path_to_cache=arguments.data_cache_path,
        tokenizer=get_tokenizer(),
        reset_position_ids=arguments.reset_position_ids,
        reset_attention_mask=arguments.reset_attention_mask,
        eod_mask_loss=arguments.eod_mask_loss,
        create_attention_mask=arguments.create_attention_mask_in_dataloader,
    )
    kind = MockGPTDataset if arguments.mock_data else GPTDataset
    return BlendedMegatronDatasetBuilder(kind, sizes, lambda: True, config).build()


def forward(
    batches: Iterator[dict[str, torch.Tensor]], model: Any
) -> tuple[torch.Tensor, Callable[..., Any]]:
    batch = {name: tensor.cuda(non_blocking=True) for name, tensor in next(batches).items()}
    inputs = batch["tokens"], batch["position_ids"], batch.get("attention_mask")
    token_losses = model(*inputs, labels=batch["labels"], loss_mask=batch["loss_mask"])
    return token_losses, functools.partial(masked_sum, batch["loss_mask"])


def masked_sum(mask: torch.Tensor, token_losses: torch.Tensor) -> tuple[Any, ...]:
    total, count = (token_losses.float() * mask).sum(), mask.sum()
    if get_args().check_for_nan_in_loss_and_grad:
        get_rerun_state_machine().validate_result(
            result=total,
            rejection_func=lambda loss: ~loss.isfinite(),
            message="found NaN in local forward loss calculation",
            tolerance=0.0,
            fatal=True,
        )
    return total, count.int(), {"lm loss": torch.stack([total.detach(), count])}


def main() -> None:
    arguments = parse_and_validate_args()
    if arguments.context_parallel_size > 1:
        raise SystemExit("This script has no context parallelism. Use Megatron-LM's own pretrain_gpt.py.")
    if rows := os.environ.get("GTP_PAD_FOR_ALIGNMENT"):
        update = gtp.update_gtp_config
        gtp.update_gtp_config = lambda **options: update(**{**options, "pad_for_alignment": int(rows)})
    # A release holds the index builder compiled, and no Makefile.
    dataset_utils.compile_helpers = lambda: None
    datasets.is_distributed = True  # type: ignore[attr-defined]
    config = pretrain_cfg_container_from_args(arguments, gpt_config_from_args(arguments))
    # Releases from 0.21 read a global copy of it.
    if hasattr(global_vars, "set_run_config"):
        global_vars.set_run_config(config)
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward)


if __name__ == "__main__":
    main()
