"""The list of the kinds of cluster."""

import dataclasses
import math

from twinrun.configs.compose import Composed
from twinrun.errors import InputError
from twinrun.launch.local.cluster import LocalCluster
from twinrun.launch.protocol import Cluster
from twinrun.launch.slurm.cluster import SlurmCluster

CLUSTERS: list[type[Cluster]] = [LocalCluster, SlurmCluster]


def checked_cluster(composed: Composed) -> type[Cluster]:
    """Return the kind of cluster that a launch names, once it has accepted every comparison's keys."""
    shared, kinds = composed.shared, {kind.name: kind for kind in CLUSTERS}
    if (kind := kinds.get(shared.cluster.name)) is None:
        raise InputError(f"cluster.name must be {' or '.join(kinds)}, not {shared.cluster.name!r}.")
    for config in composed.comparisons.values():
        container = dataclasses.replace(shared.cluster.container, image=config.cluster.container.image)
        expected = dataclasses.replace(shared.cluster, container=container)
        if (config.cluster, config.budget) != (expected, shared.budget):
            raise InputError(
                "One cluster and one budget hold for a whole launch. Of their keys, only "
                "cluster.container.image can be swept, or set by a comparison."
            )
        if (minutes := config.cluster.stall_minutes) is not None and not 0 < minutes < math.inf:
            raise InputError(f"cluster.stall_minutes must be above 0, or null, not {minutes}.")
        kind.check_config(config)
    return kind
