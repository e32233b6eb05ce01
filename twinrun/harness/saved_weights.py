"""Tell whether two checkpoints hold the same weights, whatever their layouts and precisions.

Tensors are read a piece at a time, so memory does not grow with the model.
"""

import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from twinrun.errors import InputError
from twinrun.formats.spec import digest_of
from twinrun.formats.tensor_names import gpt_name
from twinrun.harness.saved_tensors import SavedTensors

_PIECE_ELEMENTS = 1 << 22
_BY_TOKEN = ("word_embeddings.weight", "output_layer.weight", "output_layer.bias")
# E4M3 has three bits of mantissa and a largest value of 448. Unscaled, its smallest step is 2^-9.
_FP8_RELATIVE, _FP8_LARGEST, _FP8_STEP = 0.07, 448, 2**-9
# Rounding normal numbers to E2M1 moves them by a tenth of their norm, and another draw by 1.4 times it.
_FP4_RELATIVE_NORM = 0.25


def loaded_fingerprint(folder: str, source: str, quantized: str | None = None) -> str:
    """Return the fingerprint of `source` if `folder` holds its weights as well as it can, and else its own.

    `quantized` is `fp8` or `fp4` for a model that kept its matrices so, and saved them widened.
    """
    loaded, given = SavedTensors(Path(folder)), SavedTensors(Path(source))
    keys = loaded.weight_keys()
    is_same = keys == given.weight_keys() and all(_holds(loaded, given, key, quantized) for key in keys)
    return fingerprint(source if is_same or _holds_as_a_hybrid(loaded, given) else folder)


def _holds_as_a_hybrid(hybrid: SavedTensors, gpt: SavedTensors) -> bool:
    """Tell whether a HybridModel holds just the weights of a GPTModel, which may stack its layers."""
    if not any(key.startswith("decoder.final_norm") for key in hybrid.weight_keys()):
        return False
    theirs: dict[str, tuple[str, int | None]] = {}
    for key in gpt.weight_keys():
        if stacked := re.fullmatch(r"(decoder\.layers)\.(\D.*)", key):
            layers = range(gpt.described[key].size[0])
            theirs |= {f"{stacked[1]}.{layer}.{stacked[2]}": (key, layer) for layer in layers}
        else:
            theirs[key] = key, None
    ours = {gpt_name(key): key for key in hybrid.weight_keys()}
    return ours.keys() == theirs.keys() and all(
        _holds(hybrid, gpt, key, None)
        if key.endswith(_BY_TOKEN)
        else _is_rounded(hybrid.tensor(key), gpt.tensor(*theirs[name]), None)
        for name, key in ours.items()
    )


def fingerprint(folder: str) -> str:
    """Return a hash of the model's whole weights that does not depend on the layout that saved them."""
    saved = SavedTensors(Path(folder))
    digests = {}
    for key in saved.weight_keys():
        digest = hashlib.sha256()
        for box in _pieces(_unpadded_shape(saved, key)):
            digest.update(saved.part(key, box).float().numpy().data)
        digests[key] = digest.hexdigest()
    if not digests:
        raise InputError(f"{folder} holds no weights.")
    return digest_of(digests)


def _holds(loaded: SavedTensors, given: SavedTensors, key: str, quantized: str | None) -> bool:
    shape, its_shape = _unpadded_shape(loaded, key), _unpadded_shape(given, key)
    if len(shape) != len(its_shape):
        return False
    if key.endswith(_BY_TOKEN):
        # Each layout pads the vocabulary to its own multiple. Megatron cuts it, or fills it with zeros.
        its_shape[0] = min(its_shape[0], loaded.described[key].size[0])
        shape[0] = its_shape[0] if len(shape) == 1 else shape[0]
    rounding = quantized if len(shape) > 1 and not key.endswith(_BY_TOKEN) and "norm" not in key else None
    return shape == its_shape and all(
        _is_rounded(loaded.part(key, box), given.part(key, box), rounding) for box in _pieces(shape)
    )


def _is_rounded(loaded: torch.Tensor, given: torch.Tensor, quantized: str | None) -> bool:
    if torch.equal(loaded, given.to(loaded.dtype)):
        return True
    error, size = (loaded.float() - given.float()).abs(), given.float().abs()
    if quantized == "fp8":
        smallest = _FP8_STEP * max(1, float(size.max()) / _FP8_LARGEST)
        return bool((error <= _FP8_RELATIVE * size + smallest / 2).all())
    return quantized == "fp4" and bool(error.norm() <= _FP4_RELATIVE_NORM * size.norm())


def _unpadded_shape(saved: SavedTensors, key: str) -> list[int]:
    """Return a tensor's shape without the rows of zeros that end every matrix in it."""
    shape = list(saved.described[key].size)
    if len(shape) < 2:
        return shape
    *stacked, rows, columns = shape
    used, step = 0, max(1, _PIECE_ELEMENTS // 16 // max(1, columns))
    for matrix in itertools.product(*map(range, stacked)):
        for end in range(rows, used, -step):
            block = range(max(used, end - step), end)
            numbers = saved.part(key, [*(range(index, index + 1) for index in matrix), block, range(columns)])
            if (filled := numbers.float().reshape(len(block), columns).any(1).nonzero()).numel():
                used = block.start + int(filled.max()) + 1
                break
    return [*stacked, used, columns]


def _pieces(shape: Sequence[int]) -> Iterator[list[range]]:
    """Yield boxes that cover a tensor in the order of its elements."""
    if not math.prod(shape):
        return
    if math.prod(shape) <= _PIECE_ELEMENTS:
        yield list(map(range, shape))
        return
    step = max(1, _PIECE_ELEMENTS // math.prod(shape[1:]))
    for start in range(0, shape[0], step):
        yield from ([range(start, min(start + step, shape[0])), *rest] for rest in _pieces(shape[1:]))
