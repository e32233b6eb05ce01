"""Compare two saved models of any layouts, one tensor at a time."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from twinrun.analysis.tensors import signatures
from twinrun.analysis.tensors.distance import Pair, block_of_rows, ratio_of_norms
from twinrun.analysis.tensors.section import LEAST_TOLERANCE, VOCABULARY, Compared
from twinrun.analysis.tensors.stages import by_layer, findings, summary
from twinrun.errors import InputError
from twinrun.formats.diff import Diff
from twinrun.formats.tensor_names import grouped
from twinrun.formats.trace import PART, Section, qkv_rows

_VALUES_AT_ONCE = 1 << 22
_SAVED = Section(0, "state")


class Saved(Protocol):
    shapes: dict[str, tuple[int, ...]]
    arguments: dict[str, Any]
    has_flat_optimizer_state: bool
    unread: list[str]

    def read(self, name: str) -> np.ndarray: ...


def compare_checkpoints(baseline: Saved, candidate: Saved) -> Diff:
    blocks = _check_same_model(baseline, candidate)
    compared, unmatched = [], []
    kept_rows: dict[str, list[np.ndarray | slice]] = {}
    for name in (name for name in baseline.shapes if name in candidate.shapes):
        old, new = (np.atleast_1d(saved.read(name)) for saved in (baseline, candidate))
        weight = name.partition(PART)[0]
        if name == weight:
            kept_rows[name] = _matching_rows(name, old, new)
        elif weight not in baseline.shapes and old.shape == new.shape:
            kept_rows[weight] = [slice(None)] * 2
        elif any(saved.shapes[name] != saved.shapes.get(weight) for saved in (baseline, candidate)):
            unmatched.append(name)
            continue
        compared.append(_compare_tensor(name, old[kept_rows[weight][0]], new[kept_rows[weight][1]], blocks))
    unmatched += sorted(baseline.shapes.keys() ^ candidate.shapes.keys())
    differing = sorted(
        (tensor for tensor in compared if tensor.differs),
        key=lambda tensor: (PART in tensor.name, -tensor.distance),
    )
    return Diff(
        stage="state" if differing else None,
        findings=[finding for tensor in differing for finding in findings(tensor)],
        stages=[summary("state", compared)],
        layers=list(by_layer("state", compared)),
        method="Saved tensors, without their padding. The weights that differ most come first.",
        not_checked=list(_gaps(baseline, candidate, unmatched, blocks)),
    )


def _check_same_model(baseline: Saved, candidate: Saved) -> Mapping[str, int]:
    """Refuse checkpoints of two models, and return the rows of each QKV block where they are known."""
    for name in sorted({**baseline.shapes, **candidate.shapes}):
        old, new = baseline.shapes.get(name), candidate.shapes.get(name)
        if PART not in name and (old is None or new is None or old[1:] != new[1:]):
            raise _other_model(name, old or "missing", new or "missing")
    known = [qkv_rows(saved.arguments) for saved in (baseline, candidate) if "kv_channels" in saved.arguments]
    if known and known[0] != known[-1]:
        raise _other_model("a query group", *known)
    return known[0] if known else {}


def _other_model(name: str, old: object, new: object) -> InputError:
    return InputError(
        f"These are checkpoints of different models: {name} is {old} in the first and {new} in the second."
    )


def _matching_rows(name: str, old: np.ndarray, new: np.ndarray) -> list[np.ndarray | slice]:
    """Pick the rows that are not padding. GTP's are zeros, and a vocabulary's come last."""
    if len(old) == len(new):
        return [slice(None)] * 2
    used = [np.flatnonzero(tensor.reshape(len(tensor), -1).any(axis=1)) for tensor in (old, new)]
    if len(used[0]) == len(used[1]) > 0 and old.ndim > 1:
        return [*used]
    common = min(len(old), len(new))
    if name in VOCABULARY or (old.ndim > 1 and not old[common:].any() and not new[common:].any()):
        return [slice(common)] * 2
    raise _other_model(name, old.shape, new.shape)


def _compare_tensor(name: str, old: np.ndarray, new: np.ndarray, blocks: Mapping[str, int]) -> Compared:
    old, new = old.reshape(len(old), -1), new.reshape(len(new), -1)
    # A few rows at a time, since an embedding in float64 may not fit in memory.
    parts = math.ceil(old.size / _VALUES_AT_ONCE) or 1
    with np.errstate(all="ignore"):
        squares = np.hstack(
            [
                _squares(rows, others)
                for rows, others in zip(np.array_split(old, parts), np.array_split(new, parts), strict=True)
            ]
        )
    distance = ratio_of_norms(*np.sqrt(squares.sum(1)))
    by_block = {
        block: ratio_of_norms(*np.sqrt(squares[:, rows].sum(1)))
        for block, rows in block_of_rows(name, np.arange(len(old)), blocks).items()
    }
    differs = distance > LEAST_TOLERANCE
    return Compared(
        section=_SAVED,
        name=name,
        distance=distance,
        tolerance=LEAST_TOLERANCE,
        differs=differs,
        is_bitwise_equal=distance == 0,
        blocks={block: size for block, size in by_block.items() if size > LEAST_TOLERANCE},
        signatures=tuple(_signatures(old, new, distance)) if differs else (),
    )


def _squares(old: np.ndarray, new: np.ndarray) -> list[np.ndarray]:
    """Sum the squares of each row's difference, and of the row. A mask may hold infinities in both."""
    shared = np.isinf(old) & (old == new)
    old, new = (np.where(shared, 0, tensor).astype(np.float64, copy=False) for tensor in (old, new))
    return [np.square(old - new).sum(1), np.square(old).sum(1)]


def _signatures(old: np.ndarray, new: np.ndarray, distance: float) -> Iterator[str]:
    if old.size <= _VALUES_AT_ONCE:
        yield from signatures.of_values(Pair.of_wholes(old, new, old.shape), {})
    yield from signatures.of_rows(old, new, distance)


def _gaps(
    baseline: Saved, candidate: Saved, unmatched: list[str], blocks: Mapping[str, int]
) -> Iterator[str]:
    yield (
        "The stage at which a difference arose, and whether it exceeds rounding, which training amplifies. "
        "`twinrun diff` with overrides tells both."
    )
    steps = [saved.arguments.get("iteration") for saved in (baseline, candidate)]
    if steps[0] != steps[1]:
        yield f"The same step: the first checkpoint is of step {steps[0]}, and the second of step {steps[1]}."
    if baseline.has_flat_optimizer_state or candidate.has_flat_optimizer_state:
        yield "The distributed optimizer's flat buffers. Save with --dist-ckpt-optim-fully-reshardable."
    if unmatched:
        parts = (name.partition(PART) for name in unmatched)
        kinds = sorted({part if weight in baseline.shapes else weight for weight, _, part in parts})
        yield f"Optimizer state that is not saved alike in both: {', '.join(kinds)}."
    resized = [name for name in VOCABULARY if baseline.shapes.get(name) != candidate.shapes.get(name)]
    if resized:
        yield f"The rows of {', '.join(grouped(resized))} that only one checkpoint has."
    if unread := sorted({*baseline.unread, *candidate.unread}):
        yield f"What {', '.join(unread)} would make, since no code of a checkpoint is run."
    if not blocks and any(".linear_qkv." in name for name in baseline.shapes):
        yield "The q, k and v blocks, since the checkpoints hold no arguments."
    yield "Random number state, the learning-rate schedule and the data position."
