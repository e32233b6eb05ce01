"""Build one rank of a model of any size without memory for its tensors, and keep what Megatron logs."""

import contextlib
import logging
import os
import re
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from twinrun.errors import InputError, RunFailedError
from twinrun.formats.spec import RunSpec
from twinrun.harness.megatron import attach
from twinrun.harness.megatron.arguments import described
from twinrun.harness.megatron.training_state import TrainingState

_FACTORIES = ("empty", "full", "ones", "rand", "randn", "zeros")
_FALLBACK = re.compile(r"skip|fall(s|ing)? ?back|disabl|ignor|instead|not supported", re.IGNORECASE)


@contextlib.contextmanager
def rank_on_meta(run: RunSpec, rank: int) -> Iterator[TrainingState]:
    """Build one rank's model and optimizer on the meta device. Collectives do nothing, so it cannot train."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=run.world_size)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(run.world_size))
    # Megatron would draw each whole weight in the CPU's memory first.
    flags = {name: value for name, value in run.flags.items() if name != "use-cpu-initialization"}
    try:
        # A gloo group would wait for ranks that do not exist.
        state = attach.build(run, {**flags, "disable-gloo-process-groups": True}, _on_meta)
    except Exception as error:
        reason = str(error) if isinstance(error, InputError) else described(error)
        if _is_a_refusal(error):
            raise InputError(f"Its model cannot be built here. {reason}") from error
        raise RunFailedError(reason) from error
    yield state
    state.close()


def _is_a_refusal(error: BaseException) -> bool:
    """Tell Megatron's own `raise` or `assert` from an operation that fails only for lack of values."""
    while error.__cause__:
        error = error.__cause__
    place = traceback.extract_tb(error.__traceback__)[-1]
    is_raised = (place.line or "").startswith("raise")
    is_in_torch = Path(place.filename).is_relative_to(Path(torch.__file__).parent)
    return isinstance(error, ImportError | AssertionError) or (is_raised and not is_in_torch)


@contextlib.contextmanager
def fallback_records() -> Iterator[list[dict[str, str]]]:
    """Collect the warnings of Megatron's optimizer, and its records of any level that speak of a fallback."""
    records: list[dict[str, str]] = []

    class RecordCollector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            message = record.getMessage()
            is_fallback = record.levelno == logging.DEBUG and _FALLBACK.search(message)
            if record.levelno >= logging.WARNING or is_fallback:
                records.append({"level": record.levelname, "message": message})

    logger, collector = logging.getLogger("megatron.core.optimizer"), RecordCollector()
    logger.setLevel(logging.DEBUG)
    logger.addHandler(collector)
    try:
        yield records
    finally:
        logger.removeHandler(collector)


@contextlib.contextmanager
def _on_meta() -> Iterator[None]:
    # `with torch.device(...)` does not recognise the factories that the CPU adaptations have wrapped.
    meta = torch.device("meta")

    def defaulting(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        return lambda *arguments, device=None, **options: factory(
            *arguments, device=device or meta, **options
        )

    factories: dict[str, Any] = {name: defaulting(getattr(torch, name)) for name in _FACTORIES}
    with (
        mock.patch.multiple(torch, **factories),
        mock.patch.object(torch.cuda, "current_device", lambda: meta),
    ):
        yield
