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
    program: Program, run: RunSpec, stored: RunFolder, attempt: int, *, resumes: bool = False
) -> Instrumented:
    variables = {NOTES: str(stored.notes_prefix(attempt))}
    is_nudged = run.nudged and trainer_of(run).is_nudged_by_the_recorder
    if resumes or run.purpose != "train" or not (run.recorded_steps or is_nudged):
        return Instrumented(program, variables)
    nudge = int(run.id[:8], 16) + 1 if is_nudged else 0
    request, recorder = recording_variables(stored.recording, run.recorded_steps or 1, nudge)
    if isinstance(program, Command):
        path = os.pathsep.join(filter(None, [recorder, program.env.get("PYTHONPATH")]))
        program = dataclasses.replace(
            program,
            env={**program.env, "PYTHONPATH": path},
            import_folders=[recorder, *program.import_folders],
        )
    return Instrumented(program, variables | request)
