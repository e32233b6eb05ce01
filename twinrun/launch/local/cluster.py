"""`cluster=local`: this machine."""

import contextlib
import logging
from collections.abc import Iterator

from twinrun.configs.cluster_schema import Budget, ClusterConfig
from twinrun.configs.schema import Config
from twinrun.errors import InputError
from twinrun.formats.preview import DryRun, RunPreview
from twinrun.formats.spec import RunSpec
from twinrun.frameworks.trainers import trainer_of
from twinrun.launch.local.runner import LocalRunner
from twinrun.launch.protocol import Cluster, Request, Runner, Start
from twinrun.launch.runs.folders import has_ended
from twinrun.launch.runs.instruments import instrumented
from twinrun.processes.programs import Command
from twinrun.processes.ranks import check_fits
from twinrun.wording import plural


class LocalCluster(Cluster):
    name = "local"

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        for run in () if request.config.dry_run else request.experiment.runs():
            check_fits(run)

    @classmethod
    def check_config(cls, config: Config) -> None:
        given = config.cluster
        allowed = ClusterConfig(
            name=cls.name, stall_minutes=given.stall_minutes, ignore_changes=given.ignore_changes
        )
        if (given, config.budget) != (allowed, Budget()):
            raise InputError("A local launch has no use for cluster.* or budget.*. Add cluster=slurm.")

    def dry_run(self) -> DryRun:
        runs = self.request.experiment.at_its_costliest().runs_and_preparations()
        return DryRun(commands=list(map(self._preview, runs)))

    @contextlib.contextmanager
    def start(self, start: Start) -> Iterator[Runner]:
        experiment, folder = start.declare(), self.request.folder
        if reused := sum(has_ended(folder.run(run.id)) for run in experiment.runs()):
            logging.getLogger(__name__).info(f"Reusing {plural(reused, 'finished run')}.")
        try:
            yield LocalRunner(experiment, folder, start, self.request.config.cluster.stall_minutes)
        except KeyboardInterrupt:
            again = " without fresh=true" if self.request.config.fresh else ""
            logging.getLogger(__name__).info(f"\nInterrupted. Run the same command{again} to resume.")
            raise

    def _preview(self, run: RunSpec) -> RunPreview:
        request, trainer = self.request, trainer_of(run)
        program = trainer.program(run, request.folder, attempt := request.next_attempt(run), None)
        if isinstance(program, Command):
            stored = request.folder.run(run.id)
            program = instrumented(program, run, stored, attempt).as_command(run, stored, attempt)
        state = "finished" if request.has_arrived(run) else _size(run)
        return RunPreview(f"{run.name} ({run.id}): {state}", trainer.shown(run, program))


def _size(run: RunSpec) -> str:
    if run.device == "cuda":
        return plural(run.processes, "GPU")
    return f"{plural(run.world_size, f'{run.ranks} rank')} on the CPU"
