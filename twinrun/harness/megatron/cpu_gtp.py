"""Give GTP the few parts of Transformer Engine that it calls, for a model on Megatron's own layers."""

import importlib

from twinrun.harness.cpu import collectives, matmul
from twinrun.harness.patching import replace, returning

_GTP = "megatron.core.tensor_parallel.generalized_tensor_parallelism"


def adapt() -> None:
    replace(_GTP, "gather_along_first_dim", collectives.gather_along_first_dim)
    replace(_GTP, "reduce_scatter_along_first_dim", collectives.reduce_scatter_along_first_dim)
    replace(_GTP, "get_dummy_wgrad", matmul.get_dummy_wgrad)
    replace(_GTP, "QuantizedTensor", type("QuantizedTensor", (), {}))
    for name in ("nvtx_range_push", "nvtx_range_pop"):
        replace(_GTP, name, returning())
    # Megatron's placeholder for this flag is a mock, hence true. Releases import it under two names.
    replace(_GTP, "in_fp8_activation_recompute_phase", returning(False))
    vars(importlib.import_module(_GTP))["in_activation_recompute_phase"] = returning(False)
    # Process groups and checkpoints ignore GTP unless this says that Transformer Engine is there.
    replace("megatron.core.tensor_parallel.gtp_api", "HAVE_GTP", True)
