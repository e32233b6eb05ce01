"""`cluster=slurm`: check the plan with SLURM and the budget, submit it, and perhaps wait."""

import contextlib
import dataclasses
import logging
import shlex
import time
from collections.abc import Iterator
from pathlib import Path

from twinrun.configs.schema import Config
from twinrun.errors import InputError, RunFailedError
from twinrun.formats.preview import DryRun
from twinrun.formats.spec import RunSpec
from twinrun.frameworks.trainers import trainer_of
from twinrun.launch.plan.early_looks import EarlyLook
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.protocol import Cluster, Request, Runner, Start
from twinrun.launch.runs import folders
from twinrun.launch.runs.instruments import instrumented
from twinrun.launch.slurm import allocation, budget, checks, queue, srun, submitting
from twinrun.launch.slurm.batch import BatchJob, job_log
from twinrun.launch.slurm.job_step import minutes_to_train
from twinrun.launch.slurm.records import Setup, Stop, Submission
from twinrun.launch.slurm.runners import AllocationRunner, QueueRunner, storing_errors
from twinrun.launch.slurm.shape import shape_of
from twinrun.launch.slurm.snapshot import JobSnapshot
from twinrun.wording import hours, plural

_POLL_SECONDS = (1, 30)


class SlurmCluster(Cluster):
    name = "slurm"
    uses_workers = False

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        config, experiment, folder = request.config, request.experiment, request.folder
        self._config, self._experiment, self._folder = config, experiment, folder
        checks.check_paths(folder.out, Path.cwd())
        self._setup = Setup(
            cluster=config.cluster,
            budget=config.budget,
            workdir=str(Path.cwd()),
            snapshot=JobSnapshot.planned(folder.snapshots, experiment.arms()),
            exported=experiment.inheritance.exported,
        )
        arms = experiment.arms()
        budget.check_nodes(arms, self._setup)
        for arm in arms:
            self._srun_line(arm)
        if config.dry_run:
            return
        queue.require("sbatch", "srun", "squeue", "scontrol", "scancel")
        if refusal := self._budget_refusal():
            raise InputError(refusal)
        if config.cluster.job_id:
            allocation.check(arms, self._setup)
            return
        for run in [*{shape_of(arm, config.cluster): arm for arm in arms}.values(), None]:
            try:
                BatchJob(run, folder, self._setup).check()
            except InputError as error:
                advice = (
                    "" if run else "\nThat was the analysis job. cluster.analysis_sbatch holds its flags."
                )
                raise InputError(f"{error}{advice}\nNothing was submitted.") from None

    @classmethod
    def check_config(cls, config: Config) -> None:
        checks.check_config(config.cluster, config.budget)

    def cost(self) -> list[str]:
        experiment, cluster = self._experiment, self._config.cluster
        lines = []
        for shape in dict.fromkeys(shape_of(arm, cluster) for arm in experiment.arms()):
            size = f"{plural(shape.tasks_per_node, 'task')} and {plural(shape.gpus_per_node, 'GPU')} each"
            lines.append(f"On SLURM, a run takes {plural(shape.nodes, 'node')} with {size}.")
        first, most = (
            self._estimate(experiment.fewest_runs()),
            self._estimate(experiment.at_its_costliest().runs()),
        )
        if most.gpu_hours:
            more = f" (up to {hours(most.gpu_hours)} with added runs)" if most != first else ""
            lines.append(f"Estimate: {hours(first.gpu_hours)} GPU-hours{more}, going by {most.basis}.")
            if looks := experiment.early_looks():
                least = self._estimate(experiment.fewest_runs(), looks[0]).gpu_hours
                lines.append(f"If the first early look stops the runs, {hours(least)} GPU-hours.")
        return lines

    def dry_run(self) -> DryRun:
        """List each unfinished run's job script, and the job step that the script will start."""
        folder, cluster, scripts = self._folder, self._config.cluster, []
        for run in self._experiment.at_its_costliest().runs_and_preparations(cluster.smoke_steps):
            if not self.request.has_arrived(run):
                script = [] if cluster.job_id else BatchJob(run, folder, self._setup).script().splitlines()
                ranks = f"# Its ranks: {shlex.join(self._srun_line(run))}"
                scripts.append([f"# {run.name} ({run.id})", *script, ranks, ""])
        if not cluster.job_id:
            title = "# The analysis job, which follows each phase with --dependency=afterany"
            scripts.append([title, *BatchJob(None, folder, self._setup).script().splitlines()])
        return DryRun(scripts=scripts, refusal=self._budget_refusal())

    @contextlib.contextmanager
    def start(self, start: Start) -> Iterator[Runner]:
        folder, is_allocated = self._folder, bool(self._config.cluster.job_id)
        with folder.submitting():
            queued = queue.jobs()
            if self._config.fresh or is_allocated or self.request.stale or self._inherits_other_variables():
                self._refuse_queued(queued)
            self._setup.snapshot.take(self._experiment.arms())
            experiment = start.declare()
            submitting.begin(experiment, folder, self._setup, start.settings, queued)
            if not is_allocated:
                with storing_errors(folder):
                    yield QueueRunner(experiment, folder, start.carry_on)
                return
        # Without the lock, since this lasts as long as the training.
        with storing_errors(folder):
            yield AllocationRunner(experiment, folder, start.open_display)

    def wait(self) -> None:
        folder, started = self._folder, time.monotonic()
        try:
            while any(job.owner == queue.owner_key(folder) for job in queue.with_retries(queue.jobs)):
                time.sleep(min(max((time.monotonic() - started) / 60, _POLL_SECONDS[0]), _POLL_SECONDS[1]))
        except KeyboardInterrupt:
            logging.getLogger(__name__).info("\nStopped waiting. The jobs go on.")
            raise
        if folder.result.exists() or folder.diff.exists():
            return
        if stop := Stop.load(folder):
            raise stop.error()
        log = job_log(folder, str(Submission.load(folder).analysis_job_id))
        where = f"Its log is {log}" if log.exists() else "It was cancelled, or could not write its log"
        raise RunFailedError(f"The analysis job ended without a result. {where}\n{folders.HOW_TO_RESUME}")

    def _inherits_other_variables(self) -> bool:
        """Tell whether the stored plan inherited other variables than this launch.

        A job in the queue has the environment of the launch that submitted it.
        """
        if not self._folder.plan.exists():
            return False
        then, now = Experiment.load(self._folder).inheritance, self._experiment.inheritance
        return (then.variables, then.python_path) != (now.variables, now.python_path)

    def _refuse_queued(self, queued: list[queue.Job]) -> None:
        keys = {
            queue.work_key(self._folder, run) for run in [*self._experiment.runs_and_preparations(), None]
        }
        if ids := [job.id for job in queued if job.work in keys]:
            raise InputError(
                f"Jobs for these runs are in the queue: {', '.join(ids)}. Wait for them, or end them with "
                "`twinrun cancel`."
            )

    def _estimate(self, wanted: list[RunSpec], look: EarlyLook | None = None) -> budget.Cost:
        fresh = self._config.fresh
        return budget.estimate(wanted, self._experiment, self._folder, self._setup, fresh=fresh, look=look)

    def _budget_refusal(self) -> str | None:
        if self._has_reached_the_first_look():
            # It may have stopped the runs for good. If not, the loop holds the next phase to the budget.
            return None
        estimate = self._estimate(self._experiment.fewest_runs())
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

    def _has_reached_the_first_look(self) -> bool:
        looks, runs = self._experiment.early_looks(), self._experiment.runs(self._experiment.first_look())
        return bool(looks) and all(
            self.request.has_arrived(dataclasses.replace(run, pause_at=looks[0].step(run))) for run in runs
        )

    def _srun_line(self, planned: RunSpec) -> list[str]:
        run, cluster = self._setup.snapshot.relocated(planned), self._config.cluster
        attempt, minutes = (
            self.request.next_attempt(run),
            minutes_to_train(run, cluster, 60 * cluster.time_minutes),
        )
        program = trainer_of(run).program(run, self._folder, attempt, minutes)
        stored = self._folder.run(run.id)
        command = instrumented(program, run, stored, attempt).as_command(run, stored, attempt)
        return srun.srun_line(
            run, command, self._folder, self._setup, master=("FIRST_NODE", "PORT"), place={}
        )
