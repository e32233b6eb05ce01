"""Start one run's rank processes on this machine."""

import concurrent.futures
import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from twinrun.errors import InputError, RunFailedError
from twinrun.formats.spec import RunSpec
from twinrun.processes import machine
from twinrun.processes.programs import Call, Command, Program
from twinrun.processes.variables import torchrun_variables
from twinrun.processes.workers import Workers

MOST_RANKS_ON_FEW_CORES = 8
"""Sixty-four rank processes on two cores hang the machine for minutes."""


def check_fits(run: RunSpec) -> None:
    """Refuse a run that needs more GPUs or rank processes than this machine can offer."""
    if run.device == "cuda" and run.processes > len(machine.gpus()):
        raise InputError(
            f"Arm {run.arm} needs {run.processes} GPUs, and this machine has {len(machine.gpus())}. "
            "Use a smaller layout, device=cpu or ranks=emulated."
        )
    if run.device == "cpu" and run.processes > (most := max(machine.cores(), MOST_RANKS_ON_FEW_CORES)):
        raise InputError(
            f"Arm {run.arm} needs {run.processes} rank processes, and this machine can run {most}. "
            "Use a smaller layout, or ranks=emulated."
        )


class Ranks:
    """One program in each process of a run. A call also gets the run's `spec` and a `rendezvous`."""

    def __init__(
        self,
        workers: Workers,
        run: RunSpec,
        program: Program,
        *,
        logs: Sequence[Path] = (),
        gpus: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        shift: int = 0,
    ) -> None:
        """`logs` has a file for each rank. `shift` moves each rank on by that many GPUs."""
        shared = {
            **(env or {}),
            **torchrun_variables(run, nodes=1),
            "GROUP_RANK": "0",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        if gpus:
            shared["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        if isinstance(program, Command):
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(machine.free_port())}
            # As torchrun does, since each rank would otherwise start a thread for every core.
            if run.processes > 1 and "OMP_NUM_THREADS" not in {**os.environ, **run.variables}:
                shared["OMP_NUM_THREADS"] = "1"
        else:
            rank_arguments = {
                "spec": run.to_json(),
                "rendezvous": f"file://{workers.scratch / uuid.uuid4().hex}",
            }
            program = Call(program.target, {**program.arguments, **rank_arguments})
        self.error: BaseException | None = None
        """Why the first rank that failed did."""
        self.tasks = [
            workers.start(
                run,
                program,
                log=logs[rank] if logs else None,
                env={
                    **shared,
                    "RANK": str(rank),
                    "ROLE_RANK": str(rank),
                    "LOCAL_RANK": str((rank + shift) % run.processes),
                },
            )
            for rank in range(run.processes)
        ]
        for task in self.tasks:
            task.future.add_done_callback(lambda future: self._fail_on_first_error(future.exception()))

    def have_ended(self) -> bool:
        done = [task.future for task in self.tasks if task.future.done()]
        for future in done:
            self._fail_on_first_error(future.exception())
        return len(done) == len(self.tasks)

    def wait(self, seconds: float) -> bool:
        """Return whether every rank ended in time."""
        concurrent.futures.wait([task.future for task in self.tasks], seconds)
        return self.have_ended()

    def results(self, seconds: float) -> list[Any]:
        """Wait for the ranks, and return what each returned or raise the first error."""
        if not self.wait(seconds):
            self.kill()
            raise RunFailedError(f"The ranks did not answer within {seconds:g} s.")
        if self.error:
            raise self.error
        return [task.future.result() for task in self.tasks]

    def kill(self) -> None:
        for task in self.tasks:
            task.kill()

    def _fail_on_first_error(self, error: BaseException | None) -> None:
        if error and not self.error:
            self.error = error
            # The other ranks would wait for this one until their collective timed out.
            self.kill()
