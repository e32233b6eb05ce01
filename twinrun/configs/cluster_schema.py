"""The typed schema of where runs train and what they may cost. Only the image is part of a run's id."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(kw_only=True)
class Container:
    image: str | None = None
    """What pyxis takes as `--container-image`: a squashfs file, or an image's name."""
    mounts: list[str] = field(default_factory=list)
    """`SOURCE:TARGET[:FLAGS]`, beyond the folders that twinrun knows a run to need."""
    python: str = "python"
    """The interpreter in the image."""


@dataclass(kw_only=True)
class ClusterConfig:
    name: str = "local"
    """`local` or `slurm`. The next two keys hold for both, and the rest are for `slurm`."""
    stall_minutes: float | None = 60
    """How long ranks may go without a step, their start included, before they are ended. Null is for ever."""
    ignore_changes: list[str] = field(default_factory=list)
    """Patterns for the variables, packages and files whose change does not make a run stale."""
    account: str | None = None
    partition: str | None = None
    qos: str | None = None
    time_minutes: int = 240
    """Each job's time limit. A longer run saves, is requeued and resumes."""
    save_minutes: int | None = None
    """How long before the limit a run saves and stops. Null is a tenth of the limit, from 1 to 10."""
    max_restarts: int = 10
    """How often each run may resume, whatever stopped it."""
    nodes: int | None = None
    """For each run. Null is the fewest that hold its ranks."""
    gpus_per_node: int | None = None
    """Each rank gets one GPU. Null asks for none, or for up to 8 a node with `device=cuda`."""
    cpus_per_task: int | None = None
    setup: list[str] = field(default_factory=list)
    """Shell lines that begin every job, such as `module load cuda`."""
    sbatch: dict[str, Any] = field(default_factory=dict)
    """More flags for the jobs that train. Here and below, `true` is a flag without a value."""
    analysis_sbatch: dict[str, Any] = field(default_factory=dict)
    """More flags for the analysis job, which needs one core and no GPU."""
    srun: dict[str, Any] = field(default_factory=dict)
    """More flags for the step that starts a run's ranks."""
    container: Container = field(default_factory=Container)
    job_id: int | None = None
    """An allocation of yours to train in. Nothing is submitted then, and the launch waits."""
    smoke_steps: int = 0
    """Steps that each arm takes, at its full size, before any run is submitted."""


@dataclass(kw_only=True)
class Budget:
    gpu_hours: float | None = None
    """For the whole experiment. A plan over it is refused, and no run is added or resumed beyond it."""
    max_nodes: int | None = None
    """The most nodes that the experiment's runs hold at once."""
    step_seconds: float | None = None
    """What to expect of a step, until an arm's own steps have been timed."""
