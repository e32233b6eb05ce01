"""The result of an experiment that may add no more runs, although its design calls for some."""

from typing import Any

from twinrun import store
from twinrun.analysis.comparison import Comparison
from twinrun.analysis.contrast import contrast
from twinrun.analysis.family import holm
from twinrun.analysis.result import provenance, result_json
from twinrun.cli import _verdict
from twinrun.launch.experiment import Experiment
from twinrun.launch.stages import next_stage
from twinrun.redaction import redacted
from twinrun.store import ExperimentFolder


def last_look(experiment: Experiment, folder: ExperimentFolder, why: str) -> dict[str, Any]:
    """Store the last declared look that the run folders allow, at its declared level. There must be one."""
    replicates, judged = experiment.first_look(), list[Comparison]()
    count = len(experiment.comparisons)
    while not next_stage(experiment, folder, replicates):
        by_name = {
            each.name: _verdict._compare(each, folder, replicates[each.name])
            for each in experiment.comparisons
        }
        differences = (
            contrast(by_name[a], by_name[b], name=name) for name, (a, b) in experiment.contrasts.items()
        )
        judged = holm([*by_name.values(), *differences])
        if not any(each.wants_more_runs for each in judged[:count]):
            break
        replicates = {each.name: replicates[each.name] + each.wants_more_runs for each in judged[:count]}

    warned = [each.with_warnings(why) if each.wants_more_runs else each for each in judged[:count]]
    result = {
        **result_json(warned, judged[count:], curves=True),
        **provenance(["launch", *experiment.command]),
        "experiment": {"name": experiment.name},
    }
    audits = store.read_json(folder.audit)["comparisons"] if folder.audit.exists() else {}
    for planned, entry in zip(experiment.comparisons, result["comparisons"], strict=True):
        entry |= {"audit": audits.get(planned.name), "arms": {}}
        for side, runs in (("baseline", planned.baseline), ("candidate", planned.candidate)):
            entry["arms"][side] = _verdict._arm(runs[0], folder)
            entry[side] = [
                {**described, "id": run.id} for described, run in zip(entry[side], runs, strict=False)
            ]
    store.write_json(folder.result, result := redacted(result))
    return result
