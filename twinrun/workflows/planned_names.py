"""A stored run under this experiment's names.

Another experiment may have trained it: under another arm's name, or from another commit with the same code.
"""

import dataclasses

from twinrun.analysis.curves.run import Run
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import RunFolder
from twinrun.frameworks.trainers import trainer_of
from twinrun.launch.plan.resolve import code_settings


def named_as_planned(curve: Run, run: RunSpec) -> Run:
    return dataclasses.replace(curve, name=run.name, settings={**curve.settings, **code_settings(run)})


def versions_as_planned(stored: RunFolder, run: RunSpec) -> dict[str, str]:
    return stored.manifest().versions | trainer_of(run).versions(run)
