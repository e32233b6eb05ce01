"""Find the training command in a job script, by reading it and never by running it."""

from twinrun.errors import InputError
from twinrun.frameworks.megatron.recipe.command_line import TrainingCall, has_megatron_flags, training_call
from twinrun.frameworks.megatron.recipe.config import Recipe
from twinrun.frameworks.megatron.recipe.shell_reader import Reader, ShellCommand
from twinrun.frameworks.megatron.recipe.unknowns import OTHER_SOURCES, UNKNOWN, unknown
from twinrun.secrets import scrub


def read_job_script(text: str) -> TrainingCall:
    return _find_training_call(_read_script(text).commands)


def recipe_in_script(text: str) -> Recipe:
    reader = _read_script(text)
    recipe = Recipe.of(_find_training_call(reader.commands))
    for file in reader.unread_files:
        recipe.notes.append(
            f"{scrub(file)} is sourced and was not read, so any variable it may set is unknown."
        )
    return recipe


def _read_script(text: str) -> Reader:
    reader = Reader()
    try:
        reader.read(text)
    except RecursionError:
        raise InputError(f"The script nests too deeply to read. Flatten a copy. {OTHER_SOURCES}") from None
    return reader


def _find_training_call(commands: list[ShellCommand]) -> TrainingCall:
    """Pick the script's one training command, and refuse a script with none or several."""
    stray = [
        command for command in commands if command.words[0].startswith("--") and command.words[0][2:3] != "\0"
    ]
    if stray and len(stray) == len(commands):
        return TrainingCall(None, [word for command in stray for word in command.words], stray[-1].exported)
    if stray:
        flag = UNKNOWN.sub(r"\1", stray[0].words[0].partition("=")[0])
        raise InputError(
            f"Line {stray[0].line} begins with {flag}, outside any command. The line before it "
            "needs a backslash at its very end, with no blank or comment after it."
        )
    # Other scripts prepare data or convert checkpoints.
    training = [command for command in commands if has_megatron_flags(command.words)]
    found = []
    for command in training or commands:
        if call := training_call(command.words, command.exported):
            found.append((command.line, call))
        elif training:
            raise InputError(
                f"Line {command.line} has Megatron's flags, but no .py script. Name it, in a copy. "
                f"{OTHER_SOURCES}"
            )
    if not found:
        raise InputError(
            f"No command gives a .py script any flags. Name the file with that command. {OTHER_SOURCES}"
        )
    first = found[0][1]
    if any(_script_and_arguments(call) != _script_and_arguments(first) for _, call in found):
        lines = ", ".join(dict.fromkeys(str(line) for line, _ in found))
        raise InputError(
            f"Lines {lines} run scripts with different flags. Keep one, in a copy. {OTHER_SOURCES}"
        )
    exported = {
        name: value if all(call.exported.get(name) == value for _, call in found) else unknown(f"${name}")
        for _, source in found
        for name, value in source.exported.items()
    }
    return TrainingCall(first.script, first.words, exported)


def _script_and_arguments(call: TrainingCall) -> list[str]:
    return [(call.script or "").rpartition("/")[2], *call.words]
