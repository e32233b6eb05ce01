"""Note the dtype in which GTP sums each weight's gradient across ranks.

The sum is added to a wider buffer afterwards, and errs by less than one module's rounding, so neither the
buffer's dtype nor its values would show a narrow one.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

from twinrun.harness.megatron.weights import Model


def watch(model: Model) -> dict[torch.Tensor, torch.dtype]:
    """Map each weight to the dtype in which its gradient is reduced. The result fills as the model trains.

    Only Megatron's own linear layers are watched. Its embedding always sends the activations' dtype, and what
    Transformer Engine's layers send is not Megatron's choice.
    """
    sent: dict[torch.Tensor, torch.dtype] = {}

    def noting(
        weight: torch.Tensor, reduce: Callable[..., Any], gradient: Any, *more: Any, **options: Any
    ) -> Any:
        sent[weight] = gradient.dtype
        return reduce(gradient, *more, **options)

    for module in (module for chunk in model for module in chunk.modules()):
        weight: Any = getattr(module, "weight", None)
        is_own = isinstance(module, ColumnParallelLinear | RowParallelLinear)
        if is_own and hasattr(weight, "wgrad_reduce_scatter"):
            weight.wgrad_reduce_scatter = functools.partial(noting, weight, weight.wgrad_reduce_scatter)
    return sent
