"""Hold GTP's shard alignment at a number of rows. No flag of Megatron's sets it."""

import contextlib
import importlib.util
from typing import Any
from unittest import mock

_GTP = "megatron.core.tensor_parallel.generalized_tensor_parallelism"


def gtp_padding(rows: int | None) -> contextlib.AbstractContextManager[Any]:
    """Pin GTP's padding while a model is built. None leaves it to Megatron, which may be older than GTP."""
    if rows is None or importlib.util.find_spec(_GTP) is None:
        return contextlib.nullcontext()
    from megatron.core.tensor_parallel import generalized_tensor_parallelism as gtp

    update, pinned = gtp.update_gtp_config, {"pad_for_alignment": rows}
    return mock.patch.object(gtp, "update_gtp_config", lambda **options: update(**{**options, **pinned}))
