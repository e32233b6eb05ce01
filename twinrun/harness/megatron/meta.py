"""Build one rank of a model of any size without memory for its tensors, and keep what Megatron logs."""

import contextlib
import importlib.util
import logging
import re
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.training import training

from twinrun.errors import InputError
from twinrun.harness.megatron import emulation
from twinrun.harness.megatron.trainer import Trainer
from twinrun.spec import Flags, RunSpec

_FACTORIES = ("empty", "full", "ones", "rand", "randn", "zeros")
_FALLBACK = re.compile(r"skip|fall(s|ing)? ?back|disabl|ignor|instead|not supported", re.IGNORECASE)


@contextlib.contextmanager
def rank_on_meta(run: RunSpec, rank: int) -> Iterator[Trainer]:
    _check_transformer_engine(run.flags)
    setup = training.setup_model_and_optimizer

    def setup_on_meta(*arguments: Any, **options: Any) -> Any:
        with _on_meta(), _any_head_sizes():
            return setup(*arguments, **options)

    # Megatron would draw each whole weight in the CPU's memory first.
    flags = {name: value for name, value in run.flags.items() if name != "use-cpu-initialization"}
    with mock.patch.object(training, "setup_model_and_optimizer", setup_on_meta):
        try:
            trainer = emulation.one_rank_of(
                flags, run.world_size, pad_for_alignment=run.pad_for_alignment, rank=rank
            )
        except Exception as error:
            raise InputError(f"Its model cannot be built here. {_reason(error)}") from error
    yield trainer
    trainer.close()


@contextlib.contextmanager
def fallback_records() -> Iterator[list[dict[str, str]]]:
    """The warnings of Megatron's optimizer, and its records of any level that speak of a fallback."""
    records: list[dict[str, str]] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            message = record.getMessage()
            is_fallback = record.levelno == logging.DEBUG and _FALLBACK.search(message)
            if record.levelno >= logging.WARNING or is_fallback:
                records.append({"level": record.levelname, "message": message})

    logger, collector = logging.getLogger("megatron.core.optimizer"), Collector()
    logger.setLevel(logging.DEBUG)
    logger.addHandler(collector)
    try:
        yield records
    finally:
        logger.removeHandler(collector)


def _check_transformer_engine(flags: Flags) -> None:
    # Megatron replaces the missing classes with mocks, which fail obscurely or not at all.
    asking: list[str] = [name for name in ("fp8-format", "fp4-format", "moe-grouped-gemm") if name in flags]
    if flags.get("transformer-impl") != "local":
        asking.append("transformer-impl")
    if asking and importlib.util.find_spec("transformer_engine") is None:
        raise InputError(
            f"Its --{asking[0]} needs Transformer Engine, which is not installed. Remove that flag, "
            "and keep transformer-impl=local, to use Megatron's own layers."
        )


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


def _any_head_sizes() -> Any:
    """Megatron's own attention kernel refuses MLA's head sizes. It has no weights, and is not run here."""
    build = DotProductAttention.__init__
    return mock.patch.object(
        DotProductAttention,
        "__init__",
        lambda *arguments, k_channels=None, v_channels=None, **options: build(*arguments, **options),
    )


def _reason(error: BaseException) -> str:
    if isinstance(error, InputError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {Path(place.filename).name}, at `{place.line}`: {error}"
