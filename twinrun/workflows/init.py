"""Turn a job script, a YAML recipe, a command or a Megatron log into a model config."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from twinrun.analysis.readers.files import LogFile
from twinrun.frameworks.recipes import MadeConfig, write_model_config

_LOG_HEAD_BLOCKS = 64


def init(
    name: str, out: Path, *, file: Path | None = None, log: Path | None = None, command: Sequence[str] = ()
) -> MadeConfig:
    """Write `out/model/NAME.yaml` from one of `file`, `log` and `command`. None of them is run."""
    head = (log, "".join(itertools.islice(LogFile(log).blocks(), _LOG_HEAD_BLOCKS))) if log else None
    return write_model_config(name, out, file=file, log=head, command=command)
