"""What the trainers share: a run's variables and image, and the plain command that starts a rank."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from twinrun.configs.schema import Arm, Config
from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec, Source, digest_of, sampled_digest
from twinrun.formats.store import ExperimentFolder
from twinrun.processes.programs import PACKAGES, Command
from twinrun.secrets import is_secret, scrub

_WITNESS = PACKAGES / "twinrun/harness/witness"


def environment(config: Config, arm: Arm) -> dict[str, str]:
    variables = {
        str(name): str(value) for name, value in config.variables_of(arm).items() if value is not None
    }
    for name, value in variables.items():
        refuse_secret(name, value)
    return variables


def unset_variables(config: Config, arm: Arm) -> list[str]:
    return sorted(str(name) for name, value in config.variables_of(arm).items() if value is None)


def refuse_secret(name: str, value: str) -> None:
    if is_secret(name) or scrub(value) != value:
        raise InputError(
            f"{name} holds a secret, and a config is stored with its runs. Export it in your shell instead: "
            "runs inherit the environment."
        )


def python_path(run: RunSpec, first: Sequence[str]) -> str:
    """Make a PYTHONPATH of these folders, and then the arm's own or else the shell's."""
    inherited = None if "PYTHONPATH" in run.unset else os.environ.get("PYTHONPATH")
    return os.pathsep.join(dict.fromkeys(filter(None, [*first, run.env.get("PYTHONPATH", inherited)])))


def with_witness(command: Command) -> Command:
    """Put the witness on a command's path, to note what the ranks import and read."""
    env = {
        **command.env,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_WITNESS), command.env["PYTHONPATH"]])),
    }
    return Command(command.words, env, [str(_WITNESS), *command.import_folders])


def as_typed(run: RunSpec, command: Command) -> str:
    unset = ["env"] * bool(run.unset) + [f"-u {shlex.quote(name)}" for name in run.unset]
    variables = [f"{name}={shlex.quote(value)}" for name, value in command.env.items()]
    return " ".join([*unset, *variables, shlex.join(command.words)])


def data_cache(run: RunSpec, folder: ExperimentFolder) -> Path:
    """Return where Megatron indexes the data. An ablation has no init to do that once for all its runs."""
    return folder.run(run.id).path / "data-cache" if run.held_out else folder.data_cache


def container(config: Config) -> Source | None:
    """Identify the container's image.

    As pyxis tells them apart, an image is a file or else a name in a registry.
    """
    if not (image := config.cluster.container.image):
        return None
    if not image.startswith(("/", "./", "../", "~")) and not image.endswith(".sqsh"):
        return Source(name=image, path=image, digest=digest_of(image))
    file = Path(image).expanduser().resolve()
    if not file.is_file():
        raise InputError(f"cluster.container.image: {file} is not a file.")
    return Source(name=str(file), path=str(file), digest=sampled_digest(file))


def megatrons_keys(config: Config) -> list[str]:
    """List what a config sets that only Megatron's trainers can act on."""
    arms = (config.baseline, config.arm)
    given = {
        "Megatron's flags": config.flags
        or any(arm.flags or config.model_of(arm).flags or config.optimizer_of(arm).flags for arm in arms),
        "a Megatron release": any(
            section.code.release and not section.code.path for section in (*arms, config)
        ),
        "arm=single": not all(arm.parallel for arm in arms),
        "arm=hybrid": any(arm.hybrid for arm in arms),
        "shrink": config.shrink not in (None, "false", "False"),
        "ranks=emulated": config.ranks == "emulated",
        "branch_from": config.branch_from,
        "data.path": config.data.path or any(arm.data.path for arm in arms),
        "data.held_out": config.data.held_out,
        "trainer.script": config.trainer.script,
    }
    return [what for what, is_given in given.items() if is_given]
