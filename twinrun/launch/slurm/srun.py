"""The one `srun` line that starts a run's ranks, on the nodes themselves or in a pyxis container."""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder
from twinrun.frameworks.protocol import own_packages
from twinrun.frameworks.trainers import trainer_of
from twinrun.launch.slurm.records import Setup
from twinrun.launch.slurm.shape import shape_of
from twinrun.processes.programs import PACKAGES, Command
from twinrun.processes.variables import device_connections, torchrun_variables

# Runs in each task, inside the container if there is one. Users' text reaches it only as arguments.
# Variables that are set here win over the image's, which pyxis lets win over the job's.
_RANK_PRELUDE = (
    'export RANK="$SLURM_PROCID" ROLE_RANK="$SLURM_PROCID" GROUP_RANK="$SLURM_NODEID" LOCAL_RANK="{gpu}" '
    'PYTHONPATH="$1${{PYTHONPATH:+:$PYTHONPATH}}" '
    'CUDA_DEVICE_MAX_CONNECTIONS="${{CUDA_DEVICE_MAX_CONNECTIONS:-{connections}}}"; shift; exec env "$@"'
)


def srun_line(
    run: RunSpec,
    command: Command,
    folder: ExperimentFolder,
    setup: Setup,
    *,
    master: tuple[str, str],
    place: Mapping[str, Any],
    shift: int = 0,
) -> list[str]:
    """Build the srun command for a run that reads the snapshot.

    `master` is rank 0's host and port, and `place` has more flags for srun. `shift` moves each rank on by
    that many of its node's GPUs.
    """
    cluster, shape = setup.cluster, shape_of(run, setup.cluster)
    gpu = f"$(((SLURM_LOCALID + {shift}) % {shape.tasks_per_node}))" if shift else "$SLURM_LOCALID"
    prelude = _RANK_PRELUDE.format(gpu=gpu, connections=device_connections(run))
    flags = {
        **place,
        **shape.flags(),
        "distribution": "block",
        "kill-on-bad-exit": 1,
        "export": "ALL",
        **_container_flags(run, folder, setup),
        **cluster.srun,
    }
    path = [_in_snapshot(import_folder, setup) for import_folder in command.import_folders]
    env = {name: value for name, value in command.env.items() if name != "PYTHONPATH"}
    if "PYTHONPATH" in run.variables:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [*path, run.env.get("PYTHONPATH")]))
    env |= {**torchrun_variables(run, shape.nodes), "MASTER_ADDR": master[0], "MASTER_PORT": master[1]}
    runs_our_python = run.container and command.words[0] == sys.executable
    program = cluster.container.python if runs_our_python else command.words[0]
    return [
        *["srun", *as_flags(flags), "/bin/sh", "-c", prelude, "twinrun", os.pathsep.join(path)],
        *[word for name in run.unset for word in ("-u", name)],
        *[f"{name}={value}" for name, value in env.items()],
        *[program, *(_in_snapshot(word, setup) for word in command.words[1:])],
    ]


def _in_snapshot(word: str, setup: Setup) -> str:
    """Turn a path into this twinrun into the same path into its copy."""
    if word == str(PACKAGES) or word.startswith(f"{PACKAGES}/twinrun/harness/"):
        return f"{setup.snapshot.twinrun}{word.removeprefix(str(PACKAGES))}"
    return word


def after_setup(words: Sequence[str], lines: Sequence[str]) -> list[str]:
    """Wrap a command so that the set-up lines run first, where no job script runs them."""
    return ["bash", "-ec", "\n".join([*lines, f"exec {shlex.join(words)}"])] if lines else list(words)


def as_flags(flags: Mapping[str, Any]) -> list[str]:
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in chosen(flags).items()]


def chosen(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Spell flags as SLURM does, and drop those that a later `false` or `null` removes."""
    spelled = {name.replace("_", "-"): value for name, value in flags.items()}
    return {name: value for name, value in spelled.items() if value is not None and value is not False}


def mounts(run: RunSpec, folder: ExperimentFolder, setup: Setup) -> dict[str, str]:
    """Map each folder in the run's container to the node's folder that it shows."""
    listed = _container_flags(run, folder, setup).get("container-mounts", "")
    pairs = (mount.split(":") for mount in listed.split(",") if mount)
    return {pair[min(1, len(pair) - 1)]: pair[0] for pair in pairs}


def _container_flags(run: RunSpec, folder: ExperimentFolder, setup: Setup) -> dict[str, str]:
    if run.container is None:
        return {}
    user_mounts = setup.cluster.container.mounts
    needed = {*_needed_folders(run), folder.out, Path(setup.workdir)} - {Path("/")}
    outermost = sorted(str(path) for path in needed if needed.isdisjoint(path.parents))
    for path in outermost:
        # pyxis splits at the first two, and puts the rest into a shell script unquoted.
        if found := re.search(r'[,:$`"]', path):
            raise InputError(f"pyxis cannot mount {path}, since it holds {found[0]!r}. Use another folder.")
    return {
        "container-image": run.container.path,
        "container-mounts": ",".join([*(f"{path}:{path}" for path in outermost), *user_mounts]),
        "container-workdir": setup.workdir,
    }


def _needed_folders(run: RunSpec) -> Iterator[Path]:
    for path in map(Path, run.inputs):
        yield path if path.is_dir() else path.parent
    files = trainer_of(run).files(run)
    yield from (file.parent for named in files.named.values() for file in named)
    yield from (*files.caches, *files.others)
    if run.branch:
        yield Path(run.branch.path)
    # Unmounted, an arm's own packages would be passed over in silence, and the arms would be the same.
    yield from own_packages(run)


def is_job_variable(variable: str) -> bool:
    """Tell whether SLURM set a variable to describe a job or step, not to reach the controller."""
    kept = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
    return variable.startswith(("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_")) and variable not in kept
