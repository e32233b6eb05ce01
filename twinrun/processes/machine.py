"""What this machine offers to local runs."""

import functools
import os
import shutil
import socket
import subprocess
from pathlib import Path

from twinrun.errors import InputError

_LEAST_FREE_BYTES = 64 << 20
_QUERY_SECONDS = 60


def cores() -> int:
    return len(os.sched_getaffinity(0))


@functools.cache
def gpus() -> tuple[str, ...]:
    """The GPUs that runs may use, as CUDA_VISIBLE_DEVICES names them."""
    if shutil.which("nvidia-smi") is None:
        return ()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return tuple(gpu for gpu in visible.split(",") if gpu and gpu != "-1")
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True, timeout=_QUERY_SECONDS, check=False)
    return tuple(word for word in listed.stdout.split() if word.startswith("GPU-"))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def check_disk(out: Path) -> None:
    existing = next(folder for folder in (out, *out.parents) if folder.exists())
    if (free := shutil.disk_usage(existing).free) < _LEAST_FREE_BYTES:
        raise InputError(
            f"The disk that holds {out} is full ({free >> 20} MB free). Free some space, or set out=DIR, "
            "and launch again: what was recorded is kept."
        )
