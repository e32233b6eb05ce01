"""The nodes, tasks and GPUs that one run takes."""

import math
from dataclasses import dataclass

from twinrun.configs.cluster_schema import Cluster
from twinrun.errors import InputError
from twinrun.spec import Flags, RunSpec

_USUAL_GPUS_PER_NODE = 8


@dataclass(frozen=True)
class Shape:
    nodes: int
    tasks_per_node: int
    gpus_per_node: int
    cpus_per_task: int | None

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node

    def flags(self) -> Flags:
        """For sbatch and srun alike: since 22.05, a step does not inherit its job's CPUs a task."""
        counts = {
            "nodes": self.nodes,
            "ntasks": self.nodes * self.tasks_per_node,
            "ntasks-per-node": self.tasks_per_node,
            "gpus-per-node": self.gpus_per_node,
            "cpus-per-task": self.cpus_per_task,
        }
        return {name: count for name, count in counts.items() if count}


def shape_of(run: RunSpec, cluster: Cluster) -> Shape:
    """One task a rank, and as many on each node."""
    tasks, most = run.processes, cluster.gpus_per_node
    if run.device == "cuda":
        if most == 0:
            raise InputError("device=cuda needs cluster.gpus_per_node of 1 or more.")
        most = most or _USUAL_GPUS_PER_NODE
    fewest = math.ceil(tasks / (most or tasks))
    nodes = cluster.nodes or next(count for count in range(fewest, tasks + 1) if tasks % count == 0)
    if tasks % nodes or nodes < fewest:
        kind = "one process for all its emulated ranks" if run.ranks == "emulated" else f"{tasks} ranks"
        room = f" of {most} GPUs" if most else ""
        raise InputError(
            f"Arm {run.arm} has {kind}, which cluster.nodes={nodes}{room} cannot share evenly. "
            "Leave cluster.nodes out, or set ranks=real and a world_size that fits."
        )
    return Shape(nodes, tasks // nodes, tasks // nodes if most else 0, cluster.cpus_per_task)
