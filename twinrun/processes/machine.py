"""What this machine offers to local runs."""

import contextlib
import functools
import os
import random
import shutil
import socket
import subprocess
from pathlib import Path

import platformdirs

from twinrun.errors import InputError

_PORTS = range(15000, 29000)
_LEAST_FREE_BYTES = 64 << 20
_QUERY_SECONDS = 60


def cache() -> Path:
    return Path(os.environ.get("TWINRUN_CACHE") or platformdirs.user_cache_path("twinrun")).resolve()


def cores() -> int:
    return len(os.sched_getaffinity(0))


@functools.cache
def gpus() -> tuple[str, ...]:
    """List the GPUs that runs may use, as CUDA_VISIBLE_DEVICES names them."""
    if shutil.which("nvidia-smi") is None:
        return ()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return tuple(gpu for gpu in visible.split(",") if gpu and gpu != "-1")
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True, timeout=_QUERY_SECONDS, check=False)
    return tuple(word for word in listed.stdout.split() if word.startswith("GPU-"))


def free_port() -> int:
    """Find a free port below the system's own range, where another run's gloo could take it first."""
    for port in random.SystemRandom().sample(_PORTS, 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise InputError(f"Found no free port between {_PORTS.start} and {_PORTS.stop} for the ranks to meet on.")


def check_disk(out: Path) -> None:
    existing = next(folder for folder in (out, *out.parents) if folder.exists())
    if (free := shutil.disk_usage(existing).free) < _LEAST_FREE_BYTES:
        raise InputError(
            f"The disk that holds {out} is full ({free >> 20} MB free). Free some space, or set out=DIR, "
            "and launch again: what was recorded is kept."
        )
