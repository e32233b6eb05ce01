"""The list of trainers."""

from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec
from twinrun.frameworks.bridge.trainer import BridgeTrainer
from twinrun.frameworks.command.trainer import CommandTrainer
from twinrun.frameworks.megatron.builtin import BuiltinTrainer
from twinrun.frameworks.megatron.script import ScriptTrainer
from twinrun.frameworks.protocol import Trainer
from twinrun.frameworks.torchtitan.trainer import TorchtitanTrainer

TRAINERS: list[Trainer] = [
    BuiltinTrainer(),
    ScriptTrainer(),
    CommandTrainer(),
    TorchtitanTrainer(),
    BridgeTrainer(),
]


def trainer_named(name: str) -> Trainer:
    for trainer in TRAINERS:
        if trainer.name == name:
            return trainer
    raise InputError(f"trainer.name must be {' or '.join(known.name for known in TRAINERS)}, not {name!r}.")


def trainer_of(run: RunSpec) -> Trainer:
    return trainer_named(run.trainer)
