"""The environment variables of the GPU libraries."""

import re

from twinrun.formats.spec import RunSpec

GPU_VARIABLE = re.compile(r"(CUDA|CUBLAS|CUDNN|NCCL|NVTE|NVSHMEM|TORCH_NCCL|PYTORCH_CUDA|UB)_\w+")
_CUDAS_OWN_CONNECTIONS = "8"


def device_connections(run: RunSpec) -> str:
    """CUDA_DEVICE_MAX_CONNECTIONS, unless it is set. Megatron asks for 1, and under FSDP for more."""
    uses_fsdp = run.trainer == "torchtitan" or run.flags.keys() & {"use-torch-fsdp2", "use-megatron-fsdp"}
    return _CUDAS_OWN_CONNECTIONS if uses_fsdp else "1"
