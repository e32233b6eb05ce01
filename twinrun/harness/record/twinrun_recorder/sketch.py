"""The sketch of a matrix X is RᵀXᵀL, where L and R hold signs that depend only on the place in the whole.

That is linear, so the sketches of shards add up to the whole's in any layout. The signs are part of the
stored format. A smaller sketch is the top left corner of a larger one.
"""

from __future__ import annotations

import functools

import torch

from .shards import Ranges, Shard, length, local

_LOW_BITS = 0xFFFFFFFF
_ROWS, _COLUMNS = 1, 2
_VALUES_AT_ONCE = 1 << 22
_ROWS_AT_ONCE = 1 << 13


def mixed(numbers: torch.Tensor, seed: int) -> torch.Tensor:
    """32 well-mixed bits for each int64. It draws on no generator, so the job's own stay as they are."""
    bits = (numbers + (seed * 0x9E3779B9 & _LOW_BITS)) & _LOW_BITS
    for _ in range(3):
        bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & _LOW_BITS
    return bits ^ (bits >> 16)


def sketch(tensor: torch.Tensor | None, place: Shard, size: int) -> torch.Tensor:
    """Rows of `size` numbers: for each block, `size` rows for a matrix and one for a vector."""
    is_vector = len(place.shape) == 1
    shape = (max(len(place.blocks), 1), 1 if is_vector else size, size)
    if tensor is None:
        return torch.zeros(shape, dtype=torch.float64, device="cpu").flatten(0, 1)
    values = local(tensor)
    values = (values.to_dense() if values.is_sparse else values).reshape(-1)
    kind, device = _exact_type(values.device), values.device
    total = torch.zeros(shape, dtype=kind, device=device)
    with torch.autocast(device.type, enabled=False):
        for offset, rows, columns in place.tiles:
            width = length(columns)
            height = max(min(_VALUES_AT_ONCE // width, _ROWS_AT_ONCE), 1)
            for start in range(0, len(rows), height):
                own = rows[start : start + height]
                part = values.narrow(0, offset + start * width, len(own) * width).view(-1, width).to(kind)
                narrow = part if is_vector else part @ _signs(columns, _COLUMNS, size, kind, device)
                total += narrow.T @ _row_signs(own, place.blocks, size, kind, device)
    return total.flatten(0, 1).to("cpu").double()


def _exact_type(device: torch.device) -> torch.dtype:
    """A job may let fp32 products round to TF32 or bf16. That setting is its own, so we go around it."""
    if device.type == "cpu":
        precision = getattr(getattr(torch.backends.mkldnn, "matmul", None), "fp32_precision", None)
        is_exact = (precision or torch.get_float32_matmul_precision()) in ("none", "ieee", "highest")
        return torch.float32 if is_exact else torch.float64
    return torch.float32 if device.type == "mps" else torch.float64


@functools.lru_cache(maxsize=32)
def _signs(ranges: Ranges, seed: int, size: int, kind: torch.dtype, device: torch.device) -> torch.Tensor:
    indices = torch.cat([torch.arange(each.start, each.stop, device=device) for each in ranges])
    bits = (mixed(indices, seed)[:, None] >> torch.arange(size, device=device)) & 1
    return (2 * bits - 1).to(kind)


@functools.lru_cache(maxsize=32)
def _row_signs(
    rows: range, blocks: tuple[tuple[str, int], ...], size: int, kind: torch.dtype, device: torch.device
) -> torch.Tensor:
    """For each block, with zeros in the other blocks' rows."""
    signs = _signs((rows,), _ROWS, size, kind, device)[None]
    if not blocks:
        return signs
    heights = torch.tensor([height for _, height in blocks], device=device)
    within = torch.arange(rows.start, rows.stop, device=device) % sum(height for _, height in blocks)
    ends = heights.cumsum(0)[:, None]
    return signs * ((ends - heights[:, None] <= within) & (within < ends))[..., None]


def forget_signs() -> None:
    _signs.cache_clear()
    _row_signs.cache_clear()
