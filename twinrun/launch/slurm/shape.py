"""The nodes, tasks and GPUs that one run takes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from twinrun.configs.cluster_schema import ClusterConfig
from twinrun.errors import InputError
from twinrun.formats.spec import Flags, RunSpec

_USUAL_GPUS_PER_NODE = 8


@dataclass(frozen=True)
class Shape:
    nodes: int
    tasks_per_node: int
    gpus_per_node: int
    cpus_per_task: int | None
    asks_for_gpus: bool = True
    """False where the user's own flags do that, or nothing may."""

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node

    def flags(self) -> Flags:
        """Return the flags for both sbatch and srun. Since 22.05, a step does not inherit CPUs per task."""
        counts = {
            "nodes": self.nodes,
            "ntasks": self.nodes * self.tasks_per_node,
            "ntasks-per-node": self.tasks_per_node,
            "gpus-per-node": self.asks_for_gpus and self.gpus_per_node,
            "cpus-per-task": self.cpus_per_task,
        }
        return {name: count for name, count in counts.items() if count}


def shape_of(run: RunSpec, cluster: ClusterConfig) -> Shape:
    """Lay a run out on nodes, with one task for each rank and equally many on every node."""
    if run.purpose == "preflight":
        # One of the run's nodes, since a site may hand out no less.
        return replace(shape_of(replace(run, purpose="train"), cluster), nodes=1, tasks_per_node=1)
    if run.purpose == "init" and run.processes == 1:
        # A trainer may save its init on one rank, whatever its runs take.
        cluster = replace(cluster, nodes=None)
    tasks, most_per_node = run.processes, cluster.gpus_per_node
    if run.device == "cuda":
        if most_per_node == 0:
            raise InputError("device=cuda needs cluster.gpus_per_node of 1 or more.")
        most_per_node = most_per_node or _USUAL_GPUS_PER_NODE
    fewest_nodes = math.ceil(tasks / (most_per_node or tasks))
    nodes = cluster.nodes or next(count for count in range(fewest_nodes, tasks + 1) if tasks % count == 0)
    if tasks % nodes or nodes < fewest_nodes:
        kind = "one process for all its emulated ranks" if run.ranks == "emulated" else f"{tasks} ranks"
        room = f" of {most_per_node} GPUs" if most_per_node else ""
        raise InputError(
            f"Arm {run.arm} has {kind}, which cluster.nodes={nodes}{room} cannot share evenly. "
            "Leave cluster.nodes out, or set ranks=real and a world_size that fits."
        )
    user_requests = list(_user_gpu_requests(cluster))
    for key, count in user_requests:
        if count is not None and run.device == "cuda" and count < tasks // nodes:
            raise InputError(f"Arm {run.arm} needs {tasks // nodes} GPUs a node, and {key} asks for {count}.")
    return Shape(
        nodes,
        tasks // nodes,
        tasks // nodes if most_per_node else 0,
        cluster.cpus_per_task,
        not user_requests,
    )


def _user_gpu_requests(cluster: ClusterConfig) -> Iterator[tuple[str, int | None]]:
    """Yield each GPU request in the user's flags, with its count. SLURM refuses ours beside one.

    A step that asks for no GPUs gets all that its job has.
    """
    for key in ("sbatch", "srun"):
        for typed, value in getattr(cluster, key).items():
            name, requests = typed.replace("_", "-"), str(value).split(",")
            if name == "gres":
                requests = [
                    request
                    for request in requests
                    if request.removeprefix("gres/").partition(":")[0] == "gpu"
                ]
            if name in ("gres", "gpus-per-node") and requests:
                counts = [
                    int(last) if (last := request.rpartition(":")[2]).isdecimal() else 1
                    for request in requests
                ]
                yield f"cluster.{key}.{typed}", sum(counts) if value else None
