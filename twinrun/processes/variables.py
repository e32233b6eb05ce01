"""The environment variables of torchrun and of the GPU libraries."""

import re

from twinrun.formats.spec import RunSpec

GPU_VARIABLE = re.compile(r"(CUDA|CUBLAS|CUDNN|NCCL|NVTE|NVSHMEM|TORCH_NCCL|PYTORCH_CUDA|UB)_\w+")
_CUDAS_OWN_CONNECTIONS = "8"


RANK_VARIABLES = ("RANK", "LOCAL_RANK", "ROLE_RANK", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT")
"""With `torchrun_variables`, these are all that torchrun tells a rank."""


def torchrun_variables(run: RunSpec, nodes: int) -> dict[str, str]:
    """Return the variables that torchrun would give every rank of this run alike."""
    return {
        "WORLD_SIZE": str(run.world_size),
        "LOCAL_WORLD_SIZE": str(max(1, run.processes // nodes)),
        "GROUP_WORLD_SIZE": str(nodes),
        "ROLE_WORLD_SIZE": str(run.world_size),
        "ROLE_NAME": "default",
        # By this, Lightning and others know that their ranks have been started for them.
        "TORCHELASTIC_RUN_ID": run.id,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        # No agent hosts a store, so rank 0 must.
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }


def device_connections(run: RunSpec) -> str:
    """Return the default of CUDA_DEVICE_MAX_CONNECTIONS. Megatron asks for 1, and under FSDP for more."""
    uses_fsdp = run.trainer == "torchtitan" or run.flags.keys() & {"use-torch-fsdp2", "use-megatron-fsdp"}
    return _CUDAS_OWN_CONNECTIONS if uses_fsdp else "1"
