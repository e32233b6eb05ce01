"""What the analysis of a diff needs to know of an arm's model and layout."""

import zlib
from typing import Any

from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.utils import unwrap_model

from twinrun.formats.trace import qkv_rows
from twinrun.harness.megatron.training_state import TrainingState

_OWN_STREAMS = ("model-parallel-rng", "expert-parallel-rng")


def facts(trainer: TrainingState) -> dict[str, Any]:
    arguments = trainer.arguments
    streams = get_cuda_rng_tracker().get_states()
    return {
        "qkv_rows": qkv_rows(vars(arguments)),
        "degrees": {
            "the GTP degree": getattr(arguments, "gtp_weight_remat_size", 1),
            "the tensor-parallel degree": arguments.tensor_model_parallel_size,
            "the expert-parallel degree": arguments.expert_model_parallel_size,
            "the pipeline-parallel degree": arguments.pipeline_model_parallel_size,
            "the context-parallel degree": arguments.context_parallel_size,
            "the data-parallel degree": arguments.data_parallel_size,
            "the number of micro-batches": get_num_microbatches(),
        },
        # Megatron draws the weights in turn from one stream for each pipeline stage, so these move the draws.
        "draws": {
            "pipeline-parallel degree": arguments.pipeline_model_parallel_size,
            "number of virtual stages": arguments.virtual_pipeline_model_parallel_size,
            "expert-parallel degree": arguments.expert_model_parallel_size,
            "padded vocabulary": trainer.padded_vocabulary,
            "kind of model": type(unwrap_model(trainer.model[0])).__name__,
            "kind of layers": arguments.transformer_impl,
            "share of the weights that each rank draws by itself": {
                name: zlib.crc32(streams[name].cpu().numpy()) for name in _OWN_STREAMS if name in streams
            },
        },
    }
