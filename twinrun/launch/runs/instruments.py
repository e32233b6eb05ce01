"""What twinrun adds to each rank of any trainer: where the witness writes, and whether the recorder runs."""

import dataclasses
import os
from dataclasses import dataclass

from twinrun.formats.spec import RunSpec
from twinrun.formats.store import RunFolder
from twinrun.frameworks.trainers import trainer_of
from twinrun.harness.witness.sitecustomize import NOTES
from twinrun.processes import programs
from twinrun.processes.programs import Command, Program
from twinrun.processes.recording import recording_variables


@dataclass(frozen=True)
class Instrumented:
    program: Program
    variables: dict[str, str]

    def as_command(self, run: RunSpec, stored: RunFolder, attempt: int) -> Command:
        command = programs.as_command(self.program, run, stored.call(attempt))
        return dataclasses.replace(command, env={**command.env, **self.variables})


def instrumented(
    program: Program, run: RunSpec, stored: RunFolder, attempt: int, *, resumed_at: int | None = None
) -> Instrumented:
    variables = {NOTES: str(stored.notes_prefix(attempt))}
    if not (run.takes_steps and (trainer_of(run).is_recorded or run.recorded_steps)):
        return Instrumented(program, variables)
    request, recorder = _recorder_request(run, stored, resumed_at)
    if isinstance(program, Command):
        path = os.pathsep.join(filter(None, [recorder, program.env.get("PYTHONPATH")]))
        program = dataclasses.replace(
            program,
            env={**program.env, "PYTHONPATH": path},
            import_folders=[recorder, *program.import_folders],
        )
    return Instrumented(program, variables | request)


def _recorder_request(run: RunSpec, stored: RunFolder, resumed_at: int | None) -> tuple[dict[str, str], str]:
    """Ask for the facts of every step, and for the tensors and the nudge that this attempt needs."""
    trainer, taken = trainer_of(run), resumed_at or run.first_step
    # A trainer that cannot pause is stopped from outside.
    stop_after = 0 if trainer.can_pause else run.stop_to_resume(taken) or 0
    if run.purpose != "record":
        # One step's sketches show whether the arms start from the same weights.
        steps = run.recorded_steps or int("init" not in trainer.fingerprints)
        nudge = run.nudged * (int(run.id.rpartition("-")[2][:8], 16) + 1)
        steps, nudge = (steps, nudge) if resumed_at is None else (0, 0)
        return recording_variables(stored.recording, steps, nudge, stop_after=stop_after, resumed_at=taken)
    if run.stop_to_resume(taken):
        return recording_variables(
            stored.recording, 0, stop_after=stop_after, resumed_at=taken, without_dropout=run.without_dropout
        )
    return recording_variables(
        stored.recording,
        run.recorded_steps,
        run.rerun,
        start=run.first_recorded_step - taken,
        stop_after=run.final_step,
        resumed_at=taken,
        without_dropout=run.without_dropout,
    )
