"""Run a training script, and step in where Megatron's own `pretrain()` builds the model or takes a step."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any
from unittest import mock

from megatron.training import get_args, training

from twinrun.errors import InputError, RunFailedError, TwinrunError
from twinrun.formats.spec import Flags, RunSpec
from twinrun.harness.megatron import cpu_pretrain, script
from twinrun.harness.megatron.arguments import described, refusals_as_errors
from twinrun.harness.megatron.padding import gtp_padding
from twinrun.harness.megatron.training_state import StepResult, TrainingState

Forward = Callable[..., Any]
"""A script's function for one micro-batch. It takes the data and one chunk of the model."""
TakeStep = Callable[[Callable[[Forward], Forward]], StepResult]
"""Megatron's step. Its argument may wrap the script's forward function."""


class Enough(BaseException):
    """Ends the script. Its own handlers must not catch this."""


class _Totals(dict[str, Any]):
    """Megatron adds each loss to its totals, auxiliary ones too, and zeroes them once they are printed."""

    def __init__(self) -> None:
        self.losses: dict[str, float] = {}

    def __setitem__(self, name: str, total: Any) -> None:
        if name.endswith("loss") and (float(total) or name not in self.losses):
            self.losses[name] = float(total)
        super().__setitem__(name, total)


def build(run: RunSpec, flags: Flags, around: Callable[[], Any]) -> TrainingState:
    """Have the script build its model and optimizer, inside the context that `around` returns."""
    setup, built = training.setup_model_and_optimizer, []

    def stop(*arguments: Any, **options: Any) -> None:
        with around():
            built.append(TrainingState(get_args(), *setup(*arguments, **options)))
        raise Enough

    with mock.patch.object(training, "setup_model_and_optimizer", stop):
        _run(run, flags)
    if not built:
        raise InputError(f"{run.script and run.script.name} ended without having Megatron build a model.")
    return built[0]


def train(
    run: RunSpec,
    flags: Flags,
    each_step: Callable[[TrainingState, int, TakeStep], None],
    each_log: Callable[[dict[str, float]], None],
) -> None:
    """Run the arm's script with hooks on its steps and logs.

    `each_step` is told how many steps are done, and takes the next one.

    `each_log` then gets the losses that this rank would log for it, and may raise `Enough`.
    """
    train_step, training_log = training.train_step, training.training_log

    def logged(losses: Any, _totals: Any, *arguments: Any, **options: Any) -> Any:
        result = training_log(losses, totals := _Totals(), *arguments, **options)
        each_log(totals.losses)
        return result

    def watched(*arguments: Any, **options: Any) -> Any:
        given = inspect.signature(train_step).bind(*arguments, **options).arguments
        state = TrainingState(get_args(), given["model"], given["optimizer"], given["opt_param_scheduler"])
        returned = []

        def take(wrap: Callable[[Forward], Forward]) -> StepResult:
            rate = state.learning_rate
            returned.append(train_step(**{**given, "forward_step_func": wrap(given["forward_step_func"])}))
            loss, norm = returned[0][0].get("lm loss"), returned[0][5]
            return StepResult(loss=_number(loss), grad_norm=_number(norm), learning_rate=rate)

        try:
            each_step(state, given["iteration"], take)
        except TwinrunError:
            raise
        except Exception as error:
            raise RunFailedError(f"step {given['iteration'] + 1} raised {described(error)}") from error
        return returned[0]

    with mock.patch.multiple(training, train_step=watched, training_log=logged):
        _run(run, flags)


def _run(run: RunSpec, flags: Flags) -> None:
    assert run.script
    if run.device == "cpu":
        cpu_pretrain.adapt()
    with contextlib.suppress(Enough), refusals_as_errors(), gtp_padding(run.pad_for_alignment):
        try:
            script.run(run.script.path, flags)
        except SystemExit as ending:
            if ending.code:
                raise


def _number(value: Any) -> float | None:
    return None if value is None else float(value)
