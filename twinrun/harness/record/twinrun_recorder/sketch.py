"""The sketch of a matrix X is RᵀXᵀL, where L and R hold signs that depend only on the place in the whole.

That is linear, so the sketches of shards add up to the whole's in any layout. The signs are part of the
stored format. A smaller sketch is the top left corner of a larger one.
"""

from __future__ import annotations

import functools

import torch

from .shards import Ranges, Shard, length, local

_LOW_BITS = 0xFFFFFFFF
_ROWS, _COLUMNS, _TOKENS = 1, 2, 3
_VALUES_AT_ONCE = 1 << 22
_ROWS_AT_ONCE = 1 << 13
_FOLD = 16


def mixed(numbers: torch.Tensor, seed: int) -> torch.Tensor:
    """Hash each int64 to 32 bits. It draws on no generator, so the job's own stay as they are."""
    bits = (numbers + (seed * 0x9E3779B9 & _LOW_BITS)) & _LOW_BITS
    for _ in range(3):
        bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & _LOW_BITS
    return bits ^ (bits >> 16)


def summary_rows(place: Shard) -> int:
    """Count the rows after a sketch by which a tensor is known again when fused or transposed.

    Those of a matrix are 1ᵀXR, then the first row and the first column of RᵀXᵀR. A vector has one, with the
    sums of every 16th value.
    """
    return 1 if len(place.shape) == 1 else 3


def sketch(tensor: torch.Tensor | None, place: Shard, size: int) -> torch.Tensor:
    """Sketch a shard as rows of `size` numbers.

    Each block has `size` rows for a matrix, and one for a vector. The summary follows.
    """
    is_vector = len(place.shape) == 1
    shape = (max(len(place.blocks), 1), 1 if is_vector else size, size)
    if tensor is None:
        return torch.zeros(shape[0] * shape[1] + summary_rows(place), size, dtype=torch.float64, device="cpu")
    values = local(tensor)
    values = (values.to_dense() if values.is_sparse else values).reshape(-1)
    kind, device = _exact_type(values.device), values.device
    total = torch.zeros(shape, dtype=kind, device=device)
    summary = torch.zeros(summary_rows(place), size, dtype=kind, device=device)
    with torch.autocast(device.type, enabled=False):
        for offset, rows, columns in place.tiles:
            width = length(columns)
            height = max(min(_VALUES_AT_ONCE // width, _ROWS_AT_ONCE), 1)
            for start in range(0, len(rows), height):
                chunk = rows[start : start + height]
                part = values.narrow(0, offset + start * width, len(chunk) * width).view(-1, width).to(kind)
                narrow = part if is_vector else part @ _signs(columns, _COLUMNS, size, kind, device)
                total += narrow.T @ _row_signs(chunk, place.blocks, size, kind, device)
                if is_vector:
                    summary[0] += narrow[:, 0] @ _folding(chunk, size, kind, device)
                else:
                    signs = _signs((chunk,), _COLUMNS, size, kind, device)
                    summary += torch.stack([narrow.sum(0), narrow[:, 0] @ signs, signs[:, 0] @ narrow])
    return torch.cat([total.flatten(0, 1), summary]).to("cpu").double()


def projected(rows: torch.Tensor, size: int, *, softmax: bool = False) -> torch.Tensor:
    """Return XR: `size` numbers for each row of a matrix, or of its softmax."""
    signs = column_signs(rows.shape[1], size, rows.device)
    parts = rows.split(max(_VALUES_AT_ONCE // rows.shape[1], 1))
    wide = (part.softmax(1, torch.float32) if softmax else part for part in parts)
    return torch.cat([part.to(signs.dtype) @ signs for part in wide])


def column_signs(width: int, size: int, device: torch.device) -> torch.Tensor:
    return _signs((range(width),), _COLUMNS, size, _exact_type(device), device)


def token_signs(keys: torch.Tensor, size: int) -> torch.Tensor:
    """Return rows of L that follow each token's value, wherever in a batch it stands."""
    bits = (mixed(keys, _TOKENS)[:, None] >> torch.arange(size, device=keys.device)) & 1
    return (2 * bits - 1).to(_exact_type(keys.device))


def _exact_type(device: torch.device) -> torch.dtype:
    """A job may let fp32 products round to TF32 or bf16. That setting is its own, so we go around it."""
    if device.type == "cpu":
        precision = getattr(getattr(torch.backends.mkldnn, "matmul", None), "fp32_precision", None)
        is_exact = (precision or torch.get_float32_matmul_precision()) in ("none", "ieee", "highest")
        return torch.float32 if is_exact else torch.float64
    return torch.float32 if device.type == "mps" else torch.float64


@functools.lru_cache(maxsize=64)
def _signs(ranges: Ranges, seed: int, size: int, kind: torch.dtype, device: torch.device) -> torch.Tensor:
    indices = torch.cat([torch.arange(run.start, run.stop, device=device) for run in ranges])
    bits = (mixed(indices, seed)[:, None] >> torch.arange(size, device=device)) & 1
    return (2 * bits - 1).to(kind)


@functools.lru_cache(maxsize=32)
def _row_signs(
    rows: range, blocks: tuple[tuple[str, int], ...], size: int, kind: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Return the rows' signs for each block, with zeros in the other blocks' rows."""
    signs = _signs((rows,), _ROWS, size, kind, device)[None]
    if not blocks:
        return signs
    heights = torch.tensor([height for _, height in blocks], device=device)
    within = torch.arange(rows.start, rows.stop, device=device) % sum(height for _, height in blocks)
    ends = heights.cumsum(0)[:, None]
    return signs * ((ends - heights[:, None] <= within) & (within < ends))[..., None]


@functools.lru_cache(maxsize=32)
def _folding(rows: range, size: int, kind: torch.dtype, device: torch.device) -> torch.Tensor:
    within = torch.arange(rows.start, rows.stop, device=device) % _FOLD
    return (within[:, None] == torch.arange(size, device=device)).to(kind)


def forget_signs() -> None:
    _folding.cache_clear()
    _signs.cache_clear()
    _row_signs.cache_clear()
