"""One attempt at one run, as a step of a job that is running."""

import os
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from filelock import Timeout

from twinrun.configs.cluster_schema import ClusterConfig
from twinrun.errors import InputError, RunFailedError
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder
from twinrun.frameworks.trainers import trainer_of
from twinrun.launch.plan import matching
from twinrun.launch.plan.experiment import Experiment
from twinrun.launch.runs.attempt import Attempt, begin_attempt
from twinrun.launch.runs.folders import failure_of, has_arrived
from twinrun.launch.slurm import budget, endings, queue, srun
from twinrun.launch.slurm.queue import Allocation
from twinrun.launch.slurm.records import Setup, Stop, Submission, Usage
from twinrun.launch.slurm.shape import shape_of
from twinrun.launch.wandb.sync import syncing
from twinrun.processes import machine

_POLL_SECONDS = 0.5
_USAGE_SECONDS = 10
_CLAIM_SECONDS = 60
_KILL_SECONDS = 20
_MOST_SAVE_MINUTES = 10


class ClaimedError(InputError):
    """Another process holds the run's claim."""


def minutes_to_train(run: RunSpec, cluster: ClusterConfig, seconds_left: int | None) -> int | None:
    """Return the minutes after which the ranks must save and stop, or None for no limit or no time.

    They keep the time themselves, because srun kills them on any signal.
    """
    if seconds_left is None or not run.takes_steps:
        return None
    minutes = round(seconds_left / 60)
    minutes -= cluster.save_minutes or min(max(minutes // 10, 1), _MOST_SAVE_MINUTES)
    return minutes if minutes > 0 else None


@dataclass(frozen=True)
class JobStep:
    """A job step starts one run's ranks with srun, follows them and records what they cost."""

    experiment: Experiment
    folder: ExperimentFolder
    setup: Setup
    run: RunSpec
    stop: threading.Event
    """Set to kill the ranks."""

    def attempt(self, allocation: Allocation, *, is_own_job: bool) -> bool:
        """Train until the ranks end. Returns whether the run should have another attempt."""
        stored = self.folder.run(self.run.id)
        try:
            # Not for long, since the nodes stand idle meanwhile.
            claim = stored.claim().acquire(timeout=_CLAIM_SECONDS)
        except Timeout:
            raise ClaimedError(f"Another launch is training {stored.path}.") from None
        with claim:
            if has_arrived(self.run, stored):
                return False
            with syncing(self.experiment, self.folder, [self.run]):
                if not self._train(allocation, is_own_job=is_own_job):
                    return False
                if reason := self.reason_not_to_resume():
                    stored.update(error=f"{stored.manifest().error}. Not resumed: {reason}")
                return reason is None

    def _train(self, allocation: Allocation, *, is_own_job: bool) -> bool:
        """Make one attempt, and tell whether it ended in a way from which the run could resume."""
        run, started = self.setup.snapshot.relocated(self.run), time.monotonic()
        minutes = minutes_to_train(run, self.setup.cluster, allocation.seconds_left)
        attempt = begin_attempt(
            run,
            self.folder,
            minutes=minutes,
            inheritance=replace(self.experiment.inheritance, exported=self.setup.exported),
            stall_minutes=self.setup.cluster.stall_minutes,
            mounts=srun.mounts(run, self.folder, self.setup),
        )
        stored, gpus = attempt.stored, shape_of(run, self.setup.cluster).gpus

        def record_usage(has_crashed: bool = False, was_planned: bool = False) -> None:
            usage = Usage(
                experiment=self.folder.path.name,
                job_id=allocation.job_id,
                gpus=gpus,
                seconds=round(time.monotonic() - started, 1),
                saved_step=trainer_of(run).saved_step(stored.checkpoints) or 0,
                has_crashed=has_crashed,
                was_planned=was_planned,
            )
            usage.save(stored.usage(attempt.number))

        try:
            status = self._follow(attempt, self._start(attempt, allocation, is_own_job), record_usage)
        except InputError as error:
            stored.update(state="failed", error=str(error).removesuffix("."))
            record_usage()
            return False
        finally:
            attempt.output.close()
        state = attempt.conclude(endings.why_ranks_ended(attempt.log, status) if status else None)
        saved = trainer_of(run).saved_step(stored.checkpoints)
        is_cut_short = state == "failed" and not self.stop.is_set()
        is_preempted = is_cut_short and queue.with_retries(lambda: queue.is_preempted(allocation.job_id))
        has_crashed = (
            is_cut_short
            and (status != 0 or attempt.has_stalled)
            and not (is_preempted or attempt.watch.needs_restart)
        )
        ran_out = minutes and time.monotonic() - started > 60 * minutes
        record_usage(
            has_crashed,
            attempt.watch.needs_restart and not (is_preempted or ran_out or attempt.watch.was_signalled),
        )
        if is_cut_short and not is_preempted and attempt.watch.is_set_up_wrongly:
            # The jobs that are still queued then end at their start.
            failure = f"{failure_of(run)}: {stored.manifest().error}\nIts log is {attempt.log}"
            Stop(failure, RunFailedError.exit_status).save(self.folder)
            return False
        if state != "failed" or attempt.watch.has_faulty_gpu:
            return False
        if self.stop.is_set():
            stored.update(error=f"it was stopped at step {stored.last_step()} of {run.last_step}")
            return False
        if is_preempted:
            stored.update(error=f"{endings.PREEMPTED} at step {stored.last_step()} of {run.last_step}")
            return True
        if has_crashed:
            took_steps = stored.last_step(attempt.number) > 0
            return took_steps or attempt.has_stalled or endings.is_infrastructure_failure(attempt.log, status)
        if ran_out and saved != attempt.resumed_at and saved != run.last_step:
            stored.update(error=f"it saved step {saved} of {run.last_step} before the time limit")
            return True
        return attempt.watch.needs_restart

    def can_continue_in(self, allocation: Allocation) -> bool:
        """Tell whether the trainer stopped by design, and there is time left to train and save."""
        has_time = allocation.seconds_left is None or minutes_to_train(
            self.run, self.setup.cluster, allocation.seconds_left
        )
        return bool(has_time) and Usage.of(self.folder.run(self.run.id))[-1].was_planned

    def _start(self, attempt: Attempt, allocation: Allocation, is_own_job: bool) -> subprocess.Popen[bytes]:
        place: dict[str, Any] = {"job-name": self.run.name}
        if not is_own_job:
            # The shell that launched may be a step of this allocation itself, and hold its resources.
            place |= {"jobid": allocation.job_id, "overlap": True, "nodelist": ",".join(allocation.nodes)}
        master = allocation.nodes[0], str(machine.free_port())
        words = srun.srun_line(
            attempt.run,
            attempt.command(),
            self.folder,
            self.setup,
            master=master,
            place=place,
            shift=attempt.watch.gpu_shift,
        )
        with attempt.output.new_pipe().open("wb") as log:
            return subprocess.Popen(
                words if is_own_job else srun.after_setup(words, self.setup.cluster.setup),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.setup.workdir,
                env=self._environment(os.environ, is_own_job),
            )

    def _environment(self, inherited: Mapping[str, str], is_own_job: bool) -> dict[str, str]:
        env = {**inherited, "TWINRUN_CACHE": self.setup.snapshot.folder}
        if self.run.container:
            # The host's packages are built for another Python than the image's.
            env.pop("PYTHONPATH", None)
        if is_own_job:
            return env
        # An outer step's tasks, memory and binding would become this one's.
        return {name: value for name, value in env.items() if not srun.is_job_variable(name)}

    def _follow(
        self, attempt: Attempt, ranks: subprocess.Popen[bytes], record_usage: Callable[[], None]
    ) -> int:
        """Watch the ranks until they end or must be stopped, and return srun's exit status."""
        recorded, match = 0.0, matching.LiveCheck(self.run, self.experiment, self.folder)
        try:
            while ranks.poll() is None and not self.stop.wait(_POLL_SECONDS) and not attempt.follow():
                if time.monotonic() - recorded > _USAGE_SECONDS:
                    recorded = time.monotonic()
                    record_usage()
                match.poll()
        finally:
            # srun passes this on to the ranks as SIGKILL.
            ranks.terminate()
            try:
                ranks.wait(_KILL_SECONDS)
            except subprocess.TimeoutExpired:
                ranks.kill()
        return ranks.wait()

    def reason_not_to_resume(self) -> str | None:
        """Explain why a run that could be resumed must not be, or return None if it may."""
        stored, submission = self.folder.run(self.run.id), Submission.load(self.folder)
        crashes = [usage.saved_step for usage in Usage.of(stored)[-2:] if usage.has_crashed]
        was_planned = any(usage.was_planned for usage in Usage.of(stored)[-1:])
        restarts = submission.restarts(self.run, stored)
        if restarts and len(crashes) == 2 and crashes[0] == crashes[1]:
            return "it crashed twice without reaching another checkpoint"
        if restarts >= submission.setup.cluster.max_restarts and not was_planned:
            return f"cluster.max_restarts is {submission.setup.cluster.max_restarts}"
        rest = budget.estimate([self.run], self.experiment, self.folder, submission.setup)
        refusal = budget.refusal(
            rest, budget.used(self.experiment, self.folder, submission.setup), submission.setup
        )
        return refusal and refusal.removesuffix(".")
