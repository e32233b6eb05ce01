"""`twinrun launch cluster=slurm`: check the plan with SLURM and the budget, submit it, and perhaps wait."""

import shlex
import sys
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from rich.console import Console

from twinrun.cli._analysis_job import advance, look_within_budget, noting_errors
from twinrun.cli._plan_view import STAGES
from twinrun.configs.schema import Config
from twinrun.errors import InputError, RunFailedError
from twinrun.formats.results import Result
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder
from twinrun.frameworks.megatron.attempts import commands
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.plan.resolve import Settings
from twinrun.launch.runs import folders
from twinrun.launch.slurm import allocation, budget, checks, queue, srun, stage
from twinrun.launch.slurm.batch import Batch, job_log
from twinrun.launch.slurm.records import Setup, Stop, Submission
from twinrun.launch.slurm.shape import shape_of
from twinrun.launch.slurm.snapshot import Snapshot
from twinrun.launch.slurm.step import exit_flags
from twinrun.report.terminal import print_line, print_plain
from twinrun.wording import plural

_POLL_SECONDS = (1, 30)


class SlurmLaunch:
    def __init__(
        self, config: Config, experiment: Experiment, folder: ExperimentFolder, stale: Collection[str] = ()
    ) -> None:
        """Refuses all that can be refused before Megatron is asked about the arms, and writes nothing."""
        self._config, self._experiment, self._folder = config, experiment, folder
        self._stale = stale
        checks.check_paths(folder.out, Path.cwd())
        self._setup = Setup(
            cluster=config.cluster,
            budget=config.budget,
            workdir=str(Path.cwd()),
            snapshot=Snapshot.planned(folder.snapshots, experiment.arms()),
        )
        arms = experiment.arms()
        budget.check_nodes(arms, self._setup)
        for arm in arms:
            self._srun_line(arm)
        if config.dry_run:
            return
        queue.require("sbatch", "srun", "squeue", "scontrol", "scancel")
        if refusal := self._over_budget():
            raise InputError(refusal)
        if config.cluster.job_id:
            allocation.check(arms, self._setup)
            return
        for run in [*{shape_of(arm, config.cluster): arm for arm in arms}.values(), None]:
            try:
                Batch(run, folder, self._setup).check()
            except InputError as error:
                advice = (
                    "" if run else "\nThat was the analysis job. cluster.analysis_sbatch holds its flags."
                )
                raise InputError(f"{error}{advice}\nNothing was submitted.") from None

    def print_cost(self, console: Console) -> None:
        experiment, cluster = self._experiment, self._config.cluster
        for shape in dict.fromkeys(shape_of(arm, cluster) for arm in experiment.arms()):
            size = f"{plural(shape.tasks_per_node, 'task')} and {plural(shape.gpus_per_node, 'GPU')} each"
            print_line(console, f"On SLURM, a run takes {plural(shape.nodes, 'node')} with {size}.")
        first, most = self._estimate(experiment.first_look()), self._estimate(None)
        if most.gpu_hours:
            more = f" (up to {budget.hours(most.gpu_hours)} with added runs)" if most != first else ""
            print_line(
                console, f"Estimate: {budget.hours(first.gpu_hours)} GPU-hours{more}, going by {most.basis}."
            )

    def print_scripts(self, console: Console) -> None:
        """For each job that has yet to run, its script and the step that the script will start."""
        folder, cluster = self._folder, self._config.cluster
        for job in self._experiment.jobs(cluster.smoke_steps):
            is_redone = job.id in self._stale or (self._config.fresh and job.purpose == "train")
            if folders.has_ended(folder.run(job.id)) and not is_redone:
                continue
            script = [] if cluster.job_id else Batch(job, folder, self._setup).script().splitlines()
            ranks = f"# Its ranks: {shlex.join(self._srun_line(job))}"
            print_plain(console, [f"# {job.name} ({job.id})", *script, ranks, ""])
        if not cluster.job_id:
            title = "# The analysis job, which follows each stage with --dependency=afterany"
            print_plain(console, [title, *Batch(None, folder, self._setup).script().splitlines()])
        if refusal := self._over_budget():
            raise InputError(refusal)

    def start(self, settings: Mapping[str, Settings], declare: Callable[[], Experiment]) -> Result | None:
        """`declare` stores the plan. Returns the result, unless jobs will bring it later."""
        folder = self._folder
        with folder.submitting():
            queued = queue.jobs()
            if self._config.fresh or self._config.cluster.job_id or self._stale or self._inherits_otherwise():
                self._refuse_queued(queued)
            self._setup.snapshot.take(self._experiment.arms())
            experiment = declare()
            stage.begin(experiment, folder, self._setup, settings, queued)
            with noting_errors(folder):
                result = None if self._config.cluster.job_id else advance(experiment, folder)
        if self._config.cluster.job_id:
            return self._train_in_allocation(experiment)
        if result is None:
            where = shlex.quote(str(folder.path))
            print(f"To watch: twinrun status {where}\nTo stop:  twinrun cancel {where}")
        return self._wait() if result is None and self._config.wait else result

    def _wait(self) -> Result:
        folder, started = self._folder, time.monotonic()
        try:
            while any(job.owner == queue.owner_key(folder) for job in queue.patiently(queue.jobs)):
                time.sleep(min(max((time.monotonic() - started) / 60, _POLL_SECONDS[0]), _POLL_SECONDS[1]))
        except KeyboardInterrupt:
            print("\nStopped waiting. The jobs go on.", file=sys.stderr)
            raise
        if folder.result.exists():
            return Result.load(folder.result)
        if stop := Stop.load(folder):
            raise stop.error()
        log = job_log(folder, str(Submission.load(folder).analysis_job_id))
        where = f"Its log is {log}" if log.exists() else "It was cancelled, or could not write its log"
        raise RunFailedError(f"The analysis job ended without a result. {where}\n{folders.HOW_TO_RESUME}")

    def _train_in_allocation(self, experiment: Experiment) -> Result:
        with noting_errors(self._folder):
            while (look := look_within_budget(experiment, self._folder, self._setup)).result is None:
                print(
                    f"{STAGES[look.needed[0].purpose]}: {plural(len(look.needed), 'job')}.", file=sys.stderr
                )
                allocation.train(look.needed, experiment, self._folder)
        look.result.save(self._folder.result)
        return look.result

    def _inherits_otherwise(self) -> bool:
        """A job in the queue has the environment of the launch that submitted it."""
        if not self._folder.plan.exists():
            return False
        then, now = Experiment.load(self._folder).inheritance, self._experiment.inheritance
        return (then.variables, then.python_path) != (now.variables, now.python_path)

    def _refuse_queued(self, queued: list[queue.Job]) -> None:
        keys = {queue.work_key(self._folder, run) for run in [*self._experiment.jobs(), None]}
        if ids := [job.id for job in queued if job.work in keys]:
            raise InputError(
                f"Jobs for these runs are in the queue: {', '.join(ids)}. Wait for them, or end them with "
                "`twinrun cancel`."
            )

    def _estimate(self, replicates: Mapping[str, int] | None) -> budget.Cost:
        wanted = self._experiment.runs(replicates)
        return budget.estimate(wanted, self._experiment, self._folder, self._setup, fresh=self._config.fresh)

    def _over_budget(self) -> str | None:
        estimate = self._estimate(self._experiment.first_look())
        # A smoke run will time the steps, and the analysis job will then judge the plan.
        if not estimate.gpu_hours or (self._config.cluster.smoke_steps and not estimate.is_timed):
            return None
        used = 0 if self._config.fresh else budget.used(self._experiment, self._folder, self._setup)
        refusal = budget.refusal(estimate, used, self._setup)
        advice = (
            ""
            if estimate.is_timed
            else " For a closer estimate, set budget.step_seconds or cluster.smoke_steps."
        )
        return refusal and f"{refusal} Nothing was submitted.{advice}"

    def _srun_line(self, planned: RunSpec) -> list[str]:
        run, cluster = self._setup.snapshot.relocated(planned), self._config.cluster
        attempt = max(self._folder.run(run.id).attempts(), default=0) + 1
        job = commands.job(run, self._folder, attempt, exit_flags(run, cluster, 60 * cluster.time_minutes))
        command = commands.as_command(job, run, self._folder.run(run.id).job(attempt))
        return srun.srun_line(
            run, command, self._folder, self._setup, master=("FIRST_NODE", "PORT"), place={}
        )
