"""Multiply bf16 in fp32 and round the result, as a GPU's accumulator does.

A CPU without bf16 instructions is otherwise about eight times slower a step of Muon.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_MATMULS = frozenset({torch.Tensor.matmul, torch.Tensor.__matmul__, torch.addmm, torch.baddbmm})
_SMALL = range(1 << 8, 1 << 17)
"""Elements of a matrix. Fewer could agree by chance, and with more the time goes to the product itself."""

_Product = Callable[..., torch.Tensor]
_Layout = tuple[Sequence[int], Sequence[int]]


def widened(step: _Product) -> _Product:
    def with_wide_matmuls(*arguments: Any, **options: Any) -> torch.Tensor:
        with _WideMatmuls():
            return step(*arguments, **options)

    return with_wide_matmuls


class _WideMatmuls(TorchFunctionMode):
    def __init__(self) -> None:
        self._known: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if func not in _MATMULS or args[0].dtype != torch.bfloat16:
            return func(*args, **options)
        matrices = list(map(self._as_fp32, args))
        layouts = tuple((matrix.shape, matrix.stride()) for matrix in matrices)
        if _blas_rounds_alike(func, layouts, **options):
            return _product_without_onednn(func, matrices, options).bfloat16()
        return func(*matrices, **options).bfloat16()

    def _as_fp32(self, matrix: torch.Tensor) -> torch.Tensor:
        """Return the matrix in fp32, converting it only once.

        A step multiplies each matrix up to three times. Holding it keeps its id from being reused.
        """
        if (key := (id(matrix), matrix._version)) not in self._known:
            self._known[key] = matrix, matrix.float()
        return self._known[key][1]


def _product_without_onednn(
    product: _Product, matrices: Sequence[torch.Tensor], options: dict[str, Any]
) -> torch.Tensor:
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        return product(*matrices, **options)
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


@functools.cache
def _blas_rounds_alike(product: _Product, layouts: Sequence[_Layout], **options: Any) -> bool:
    """Tell whether BLAS gives this product the same bits as torch's default.

    At Muon's matmul precision torch may call oneDNN, whose set-up takes longer than a small product.

    Whether BLAS sums in the same order depends on the shapes and the CPU, so try both on random matrices.
    """
    generator = torch.Generator().manual_seed(0)
    matrices = [torch.empty_strided(*layout).normal_(generator=generator) for layout in layouts]
    usual = product(*matrices, **options)
    return usual.numel() in _SMALL and torch.equal(usual, _product_without_onednn(product, matrices, options))
