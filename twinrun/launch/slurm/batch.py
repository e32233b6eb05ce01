"""Job scripts, written and submitted by submitit. Its pickles only carry a call to the job."""

import os
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError, JobPaths, environment_variables

from twinrun.formats.spec import RunSpec
from twinrun.formats.store import ExperimentFolder
from twinrun.launch.slurm import queue, srun
from twinrun.launch.slurm.records import Setup
from twinrun.launch.slurm.shape import shape_of

_ANALYSIS_MINUTES = 30
_PREFLIGHT_MINUTES = 30
_FLAGS_WITH_USER_DEFAULTS = ("account", "partition", "qos", "reservation", "constraint")
# Of the job that submits, these would be wrong for the next one.
_NODE_LOCAL_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "TMPDIR")


class BatchJob(submitit.SlurmExecutor):
    """A batch job trains one run or, given None, analyses. It starts once the jobs `after` have ended."""

    def __init__(
        self, run: RunSpec | None, folder: ExperimentFolder, setup: Setup, after: Sequence[str] = ()
    ) -> None:
        super().__init__(folder.job_logs, python=f"{shlex.quote(sys.executable)} -P")
        cluster = setup.cluster
        if run:
            minutes = cluster.time_minutes
            if run.purpose == "preflight":
                minutes = min(minutes, _PREFLIGHT_MINUTES)
            job_flags = {"time": minutes, **shape_of(run, cluster).flags(), **cluster.sbatch}
        else:
            job_flags = {"time": _ANALYSIS_MINUTES, **cluster.analysis_sbatch}
        flags = srun.chosen(
            {
                "account": cluster.account,
                "partition": cluster.partition,
                "qos": cluster.qos,
                "chdir": setup.workdir,
                "dependency": ":".join(["afterany", *after]) if after else None,
                # Until all of its phase has been accepted.
                "hold": True,
                # Whatever the cluster's default is, preemption and a lost node put it back in the queue.
                "requeue": True,
                # No warning: submitit's own would reach the ranks, and kill them.
                "signal": "B:USR2@0",
                **job_flags,
            }
        )
        # sbatch's variables win over a script, so a user's defaults stay only where the script is silent.
        defaults = [f"SBATCH_{name.upper()}" for name in _FLAGS_WITH_USER_DEFAULTS if name not in flags]
        controller = [
            name for name in os.environ if name.startswith("SLURM_") and not srun.is_job_variable(name)
        ]
        self._inherited = {name: os.environ[name] for name in (*defaults, *controller) if name in os.environ}
        snapshot = shlex.quote(str(setup.snapshot.twinrun))
        self.update_parameters(
            job_name=queue.job_name(folder, run),
            wckey=None,
            stderr_to_stdout=True,
            # submitit's srun would start Python in every task, and so need twinrun in the image.
            use_srun=False,
            setup=["set -e", *cluster.setup, f'export PYTHONPATH={snapshot}"${{PYTHONPATH:+:$PYTHONPATH}}"'],
            additional_parameters=flags,
        )

    @classmethod
    def affinity(cls) -> int:
        """Tell submitit that SLURM is available. A dry run needs none, and a launch has checked."""
        return 1

    def script(self) -> str:
        # submitit has no public way to show a script, so pyproject.toml pins its version.
        return self._make_submission_file_text(self._submitit_command_str, "")

    def check(self) -> None:
        """Have SLURM judge the job without queueing it."""
        with submitit.helpers.clean_env(), environment_variables(**self._inherited):
            queue.call("sbatch", "--test-only", stdin=self.script())

    def hold(self, function: Callable[..., None], *arguments: Any) -> str:
        """Queue a call, held, and return its job's id."""
        local = _NODE_LOCAL_VARIABLES if "SLURM_JOB_ID" in os.environ else ()
        try:
            with submitit.helpers.clean_env(local), environment_variables(**self._inherited):
                return self.submit(function, *arguments).job_id
        except (FailedJobError, FailedSubmissionError) as error:
            raise queue.SlurmError(f"SLURM's sbatch said: {error}") from None


def job_log(folder: ExperimentFolder, job_id: str) -> Path:
    return JobPaths(folder.job_logs, job_id).stdout
