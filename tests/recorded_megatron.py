"""Record a Megatron training script on real CPU ranks, which are forked from one import of Megatron."""

import dataclasses
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from twinrun.configs.compose import compose
from twinrun.formats.spec import Source, digest_of
from twinrun.frameworks.megatron.arms import sources
from twinrun.frameworks.megatron.probes.diff_plan import plan_diff
from twinrun.processes.programs import Call
from twinrun.processes.ranks import Ranks
from twinrun.processes.recording import recording_variables
from twinrun.workflows.diff_records import diff_records

STEPS, SECONDS = 3, 300
# With these, one seed does not give the weights of one rank.
DRAWN_BY_LAYOUT = {"pipeline-model-parallel-size", "expert-model-parallel-size", "moe-grouped-gemm"}


def train(spec, rendezvous, flags):
    """In a rank. Returns each step's loss, where the rank has it."""
    from megatron.training import training

    from twinrun.harness import record
    from twinrun.harness.megatron import script_rank

    losses, train_step = [], training.train_step

    def watched(*arguments, **options):
        result = train_step(*arguments, **options)
        losses.extend(float(loss) for loss in result[0].values())
        return result

    record.install()
    if flags.pop("pretend-optimizer-graph", False):
        bind_step_early(training)
    with mock.patch.object(training, "train_step", watched):
        script_rank.train(spec, rendezvous, flags, str(sources.cache()))
    return losses


def bind_step_early(training):
    """Wrap `step` as --optimizer-cuda-graph does, with a warm-up so long that no graph is ever captured."""
    from megatron.core.optimizer.optimizer_cuda_graph import OptimizerCudaGraphWrapper

    set_up = training.setup_model_and_optimizer

    def wrapped(*arguments, **options):
        model, optimizer, *rest = set_up(*arguments, **options)
        optimizer.step = OptimizerCudaGraphWrapper(optimizer.step, cuda_graph_warmup_steps=100)
        return model, optimizer, *rest

    training.setup_model_and_optimizer = wrapped


@dataclass(frozen=True)
class Trained:
    folder: Path
    losses: list[float]


class Recorder:
    """Trains each set of flags once. `script` replaces the one that twinrun would choose."""

    def __init__(self, workers, folder, script=None):
        self._workers, self._folder, self._script = workers, Path(folder), script

    def arms(self, overrides):
        runs = plan_diff(compose([*overrides, "ranks=real"]).shared).arms.runs
        if self._script:
            script = Source(name=str(self._script), path=str(self._script), digest="")
            runs = [dataclasses.replace(run, script=script) for run in runs]
        if not DRAWN_BY_LAYOUT & runs[1].flags.keys():
            return runs
        saving = {"lr": 0.0, "min-lr": 0.0, "exit-interval": 1, "no-save-optim": True, "no-save-rng": True}
        init = {"pretrained-checkpoint": str(self.trained(runs[0], steps=0, saving=saving).folder)}
        return [dataclasses.replace(run, flags=run.flags | init) for run in runs]

    def compared(self, overrides, reruns=2):
        baseline, candidate = self.arms(overrides)
        nudged = [self.trained(baseline, nudge=1 + index).folder for index in range(reruns)]
        return diff_records(self.trained(baseline).folder, self.trained(candidate).folder, nudged)

    def trained(self, run, *, steps=STEPS, nudge=0, saving=None):
        """It is recorded unless `steps` is 0."""
        key = digest_of([run.code.path, run.script.path, run.flags, run.world_size, steps, nudge, saving])
        out, done = self._folder / key, self._folder / f"{key}.json"
        if not done.exists():
            shutil.rmtree(out, ignore_errors=True)
            flags = {**run.flags, "exit-interval": STEPS, "data-cache-path": str(self._folder / "data")}
            flags |= {**saving, "save": str(out), "save-interval": 1} if saving else {}
            ranks = Ranks(
                self._workers,
                run,
                Call("recorded_megatron:train", {"flags": flags}),
                logs=[out.with_suffix(".log")] * run.processes,
                env=recording_variables(out, steps, nudge)[0] if steps else {},
            )
            done.write_text(json.dumps(ranks.results(SECONDS)[-1]))
        return Trained(out, json.loads(done.read_text()))
