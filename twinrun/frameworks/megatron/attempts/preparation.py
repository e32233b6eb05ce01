"""The short runs that come before the real ones.

On GPUs, a `preflight` for each arm first judges its flags and packages there, with one process.

Under GTP or pipelines, one seed gives each layout of a script other weights. So an `init` saves the
baseline's, and builds the index cache of the data. A `check` for each arm then loads them and saves them
again, and the fingerprints of what the arms saved must agree.
"""

import dataclasses

from twinrun.formats.spec import RunSpec


def preflight(run: RunSpec) -> RunSpec:
    """Return the preflight of a run, which is the same for all of an arm's runs."""
    flags = {name: value for name, value in run.flags.items() if name != "seed"}
    return dataclasses.replace(run, purpose="preflight", flags=flags, replicate=0, init=None, nudged=False)


def init(baseline: RunSpec) -> RunSpec:
    return dataclasses.replace(baseline, purpose="init", replicate=0, init=None, branch=None, first_step=0)


def check(run: RunSpec) -> RunSpec:
    return dataclasses.replace(run, purpose="check", replicate=0)
