"""Measure Megatron's own Muon orthogonalization on test matrices."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from emerging_optimizers.utils import fp32_matmul_precision
from megatron.core.optimizer.emerging_optimizers import TensorParallelMuon
from torch.overrides import TorchFunctionMode

from twinrun.formats.newton_schulz import Precision
from twinrun.harness.megatron.arguments import refusals_as_errors

_TF32_DROPPED_BITS = 13


def measure(
    *,
    rows: list[int],
    columns: int,
    precision: Precision,
    options: dict[str, Any],
    condition: float,
    conditions: list[float],
    change: float,
) -> dict[str, Any]:
    """Measure what splitting QKV does to Muon's update, and how it amplifies rounding.

    `rows` are those of q, k and v. `options` go to Megatron's Muon.
    """
    torch.manual_seed(0)
    shape = (sum(rows), columns)
    left, right = (torch.linalg.qr(torch.randn(size, min(shape), dtype=torch.float64)).Q for size in shape)

    def test_matrix(condition_number: float) -> torch.Tensor:
        return (
            left * torch.logspace(0, -math.log10(condition_number), min(shape), dtype=torch.float64) @ right.T
        )

    def update(matrix: torch.Tensor, *, split: bool = False) -> torch.Tensor:
        weight = matrix.float()
        with refusals_as_errors(), _matmuls(precision):
            muon = TensorParallelMuon(
                [weight], split_qkv=split, is_qkv_fn=lambda _: True, qkv_split_shapes=rows, **options
            )
            return muon.orthogonalize(weight, weight).double()

    def amplification(matrix: torch.Tensor) -> float:
        direction = torch.randn_like(matrix)
        changed = matrix + direction * (change * matrix.norm() / direction.norm())
        return _relative(update(changed), update(matrix)) / change

    split, whole = update(test_matrix(condition), split=True), update(test_matrix(condition))
    blocks = dict(zip("qkv", map(_relative, whole.split(rows), split.split(rows)), strict=True))
    return {
        "split_against_whole": {**blocks, "all": _relative(whole, split)},
        "amplification": [
            {"condition": number, "factor": amplification(test_matrix(number))} for number in conditions
        ],
    }


def _relative(tensor: torch.Tensor, reference: torch.Tensor) -> float:
    return float((tensor - reference).norm() / reference.norm())


def _matmuls(precision: Precision) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    # "medium" is Megatron's default, under which Newton-Schulz works in bf16.
    stack.enter_context(fp32_matmul_precision("medium" if precision == "bf16" else "highest"))
    if precision == "tf32":
        stack.enter_context(_Tf32Matmuls())
    return stack


class _Tf32Matmuls(TorchFunctionMode):
    """Round both factors to 10 mantissa bits and sum in fp32, as a GPU's tensor cores do."""

    _MATMULS = frozenset({torch.Tensor.matmul, torch.Tensor.__matmul__, torch.addmm})

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in self._MATMULS:
            args = (*args[:-2], *map(_to_tf32, args[-2:]))
        return func(*args, **(kwargs or {}))


def _to_tf32(matrix: torch.Tensor) -> torch.Tensor:
    step = 1 << _TF32_DROPPED_BITS
    return ((matrix.view(torch.int32) + step // 2) & -step).view(torch.float32)
