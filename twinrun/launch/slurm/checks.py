"""Refuse the cluster and budget settings that would be ignored, misread or stored with a secret."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from twinrun.configs.cluster_schema import Budget, ClusterConfig, Container
from twinrun.errors import InputError
from twinrun.secrets import is_secret, scrub

_SIZE_KEYS = "cluster.nodes, cluster.gpus_per_node and cluster.cpus_per_task"
_RESERVED_FLAGS = {
    **dict.fromkeys(("nodes", "ntasks", "ntasks-per-node", "cpus-per-task"), _SIZE_KEYS),
    # Each rank has to see all the GPUs of its node, since Megatron picks one by LOCAL_RANK.
    **dict.fromkeys(("gpus", "gpus-per-task"), _SIZE_KEYS),
    "time": "cluster.time_minutes",
    "jobid": "cluster.job_id",
    **dict.fromkeys(("container-image", "container-mounts", "container-workdir"), "cluster.container"),
    **dict.fromkeys(("job-name", "output", "error", "open-mode", "chdir", "array", "wrap", "signal"), ""),
    **dict.fromkeys(("dependency", "hold", "wait", "requeue", "no-requeue", "parsable", "test-only"), ""),
    **dict.fromkeys(("clusters", "kill-on-bad-exit", "distribution", "label", "quiet"), ""),
}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")
_SHELL_EXPANSION = re.compile(r"""=["']?[$`]\S+""")


def check_config(cluster: ClusterConfig, budget: Budget) -> None:
    for key, number, least in _numbers_and_minimums(cluster, budget):
        if number is not None and not least <= number < math.inf:
            raise InputError(f"{key} must be {least} or more, not {number}.")
    if (cluster.save_minutes or 0) >= cluster.time_minutes:
        raise InputError("cluster.save_minutes must be less than cluster.time_minutes.")
    if not cluster.container.image and cluster.container != Container():
        raise InputError("cluster.container.mounts and .python need cluster.container.image.")
    if cluster.job_id and (cluster.sbatch or cluster.analysis_sbatch):
        raise InputError("With cluster.job_id nothing is submitted, so leave the sbatch flags out.")
    for key in ("sbatch", "analysis_sbatch", "srun"):
        _check_flags(f"cluster.{key}", getattr(cluster, key))
    for key in ("account", "partition", "qos"):
        _check_text(f"cluster.{key}", getattr(cluster, key) or "")
    # pyxis reads `USER@REGISTRY#IMAGE`, and takes the password from enroot's own file.
    for text in (cluster.container.image or "", *cluster.container.mounts):
        _check_text("cluster.container", text)
    for line in cluster.setup:
        _refuse_secret("cluster.setup", _SHELL_EXPANSION.sub("=;", line))


def check_paths(out: Path, workdir: Path) -> None:
    # In a log's name SLURM reads % and \ as patterns, and Python splits PYTHONPATH at colons.
    if re.search(r"[%\\:]", str(out)) or _CONTROL_CHARACTER.search(str(out)):
        raise InputError(
            f"On SLURM, `out` cannot hold %, \\, : or a control character, as {str(out)!r} does."
        )
    if "\\" in str(workdir) or _CONTROL_CHARACTER.search(str(workdir)):
        raise InputError(f"SLURM cannot be given the folder {str(workdir)!r}. Launch from another one.")


def _numbers_and_minimums(cluster: ClusterConfig, budget: Budget) -> Iterator[tuple[str, float | None, int]]:
    for key in ("time_minutes", "save_minutes", "nodes", "cpus_per_task", "job_id"):
        yield f"cluster.{key}", getattr(cluster, key), 1
    for key in ("max_restarts", "gpus_per_node", "smoke_steps"):
        yield f"cluster.{key}", getattr(cluster, key), 0
    yield "budget.max_nodes", budget.max_nodes, 1
    yield "budget.gpu_hours", budget.gpu_hours, 0
    yield "budget.step_seconds", budget.step_seconds, 0


def _check_flags(key: str, flags: Mapping[str, Any]) -> None:
    for typed, value in flags.items():
        name = str(typed).replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name) or isinstance(value, list | dict):
            raise InputError(f"{key} takes long flags without dashes, each with one value, not {typed!r}.")
        # An analysis job may have to ask for a GPU, or for more time, to be let in.
        is_allowed = key == "cluster.analysis_sbatch" and _RESERVED_FLAGS.get(name) in (
            _SIZE_KEYS,
            "cluster.time_minutes",
        )
        if name in _RESERVED_FLAGS and not is_allowed:
            instead = f" Use {_RESERVED_FLAGS[name]}." if _RESERVED_FLAGS[name] else ""
            raise InputError(f"{key}.{typed} would get in the way of the flags that twinrun sets.{instead}")
        if is_secret(name):
            _refuse_secret(key, f"{name}=...")
        _check_text(f"{key}.{typed}", str(value))


def _check_text(key: str, text: str) -> None:
    # A line break would end an #SBATCH line, and what follows it would run. sbatch drops backslashes.
    if _CONTROL_CHARACTER.search(text) or "\\" in text:
        raise InputError(f"{key} cannot hold a backslash, a line break or another control character.")
    _refuse_secret(key, text)


def _refuse_secret(key: str, text: str) -> None:
    if scrub(text) != text:
        raise InputError(
            f"{key} holds a secret, and job scripts are stored with the experiment. "
            "Export it in your shell instead: jobs inherit the environment."
        )
