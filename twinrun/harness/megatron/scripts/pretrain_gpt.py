"""Pre-train a GPT or a hybrid model with `megatron.training.pretrain()`, on mock data or indexed datasets.

A megatron-core release has no training script, so `trainer=megatron` runs this one for it. It stands alone:
on GPUs, nothing else of twinrun is imported.
"""

import functools
import inspect
import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.datasets import utils as dataset_utils
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.core.transformer.multi_token_prediction import get_mtp_ranks
from megatron.core.utils import get_batch_on_this_cp_rank
from megatron.training import argument_utils, get_args, get_tokenizer, global_vars, pretrain
from megatron.training import arguments as megatron_arguments
from megatron.training.utils import get_blend_and_blend_per_split

# Only Megatron-LM's own scripts act on these.
NOT_HONOURED = (
    *("sft", "fim_data", "dataloader_inter_document_masking", "sequence_packing_scheduler"),
    *("hybrid_context_parallel", "dynamic_context_parallel", "logits_load_dir", "check_for_spiky_loss"),
)
ASK_FOR_A_HYBRID = ("hybrid_layer_pattern", "hybrid_override_pattern", "is_hybrid_model")
# Before 0.19 the script builds the model, and this one builds only the usual GPT.
NOT_BUILT_HERE = (
    *ASK_FOR_A_HYBRID,
    *("spec", "experimental_attention_variant", "heterogeneous_layers_config_path", "use_legacy_models"),
)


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
    batches: Iterator[dict[str, torch.Tensor]], model: Any, return_schedule_plan: bool = False
) -> tuple[Any, Callable[..., Any]]:
    batch = context_share({name: tensor.cuda(non_blocking=True) for name, tensor in next(batches).items()})
    inputs = batch["tokens"], batch["position_ids"], batch.get("attention_mask")
    call = model.build_schedule_plan if return_schedule_plan else model
    token_losses = call(*inputs, labels=batch["labels"], loss_mask=batch["loss_mask"])
    return token_losses, functools.partial(masked_sum, batch["loss_mask"])


def context_share(batch: dict[str, Any]) -> dict[str, Any]:
    """This context-parallel rank's tokens of each sequence."""
    if parallel_state.get_context_parallel_world_size() == 1:
        return batch
    # From 0.18 it has to be told that the ranks are not regrouped for each batch.
    is_dynamic = [False] * (list(inspect.signature(get_batch_on_this_cp_rank).parameters)[1] != "cp_group")
    group = parallel_state.get_context_parallel_group()
    return dict(get_batch_on_this_cp_rank({"cu_seqlens": None, **batch}, *is_dynamic, cp_group=group))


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


def embedding_ranks(stages: list[int]) -> list[int]:
    """The pipeline stages that hold a copy of the embedding."""
    arguments = get_args()
    holders = {stages[0]}
    if len(stages) > 1:
        holders.update(get_mtp_ranks(stages, megatron_arguments.core_transformer_config_from_args(arguments)))
        holders.update(() if arguments.untie_embeddings_and_output_weights else stages[-1:])
    return sorted(holders)


def gpt(vp_stage: int | None = None, config: Any = None, **placement: Any) -> Any:
    arguments = get_args()
    refuse(arguments, NOT_HONOURED + NOT_BUILT_HERE)
    config = config or megatron_arguments.core_transformer_config_from_args(arguments)
    kind = {"use_transformer_engine": config.transformer_impl == "transformer_engine", "vp_stage": vp_stage}
    layers = {**kind, "normalization": config.normalization, "qk_l2_norm": arguments.qk_l2_norm}
    mtp = None
    if config.mtp_num_layers:
        last_layer = gpt_layer_specs.get_gpt_decoder_layer_specs(config, **layers)[-1]
        mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, last_layer, **kind)
    passed_on = ("fp16_lm_cross_entropy", "position_embedding_type", "rotary_percent", "rotary_base")
    return GPTModel(
        config,
        gpt_layer_specs.get_gpt_decoder_block_spec(config, **layers),
        arguments.padded_vocab_size,
        arguments.max_position_embeddings,
        share_embeddings_and_output_weights=not arguments.untie_embeddings_and_output_weights,
        rope_scaling=arguments.use_rope_scaling,
        mtp_block_spec=mtp,
        vp_stage=vp_stage,
        **placement,
        **{name: getattr(arguments, name) for name in passed_on},
    )


def refuse(arguments: Namespace, names: tuple[str, ...]) -> None:
    for name in names:
        if getattr(arguments, name, None):
            raise ValueError(
                f"twinrun's own script cannot honour --{name.replace('_', '-')} on this release. Name a "
                "Megatron-LM checkout with code.path=DIR, or your script with trainer.script=FILE."
            )


def model_config(arguments: Namespace) -> Any:
    is_hybrid = any(getattr(arguments, name, None) for name in ASK_FOR_A_HYBRID)
    return (argument_utils.hybrid_config_from_args if is_hybrid else argument_utils.gpt_config_from_args)(
        arguments
    )


def pin_padding(rows: int) -> None:
    from megatron.core.tensor_parallel import generalized_tensor_parallelism as gtp

    update = gtp.update_gtp_config
    gtp.update_gtp_config = lambda **options: update(**{**options, "pad_for_alignment": rows})


def main() -> None:
    if rows := os.environ.get("GTP_PAD_FOR_ALIGNMENT"):
        pin_padding(int(rows))
    # A release holds the index builder compiled, and no Makefile.
    dataset_utils.compile_helpers = lambda: None
    datasets.is_distributed = True  # type: ignore[attr-defined]
    given: dict[str, Any] = {}
    takes = inspect.signature(pretrain).parameters
    if takes["model_provider"].default is not None:
        given["model_provider"] = gpt
    # Before 0.18, `pretrain` reads the command line itself.
    if "cfg_container" in takes:
        arguments = megatron_arguments.parse_and_validate_args()
        refuse(arguments, NOT_HONOURED)
        model = None if given else model_config(arguments)
        given["cfg_container"] = argument_utils.pretrain_cfg_container_from_args(arguments, model)
        # Releases from 0.21 read a global copy of it.
        if hasattr(global_vars, "set_run_config"):
            global_vars.set_run_config(given["cfg_container"])
    pretrain(
        train_valid_test_dataset_provider=datasets,
        model_type=ModelType.encoder_or_decoder,
        forward_step_func=forward,
        get_embedding_ranks=embedding_ranks,
        **given,
    )


if __name__ == "__main__":
    main()
