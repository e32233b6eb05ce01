"""Watch a real optimizer step one meta parameter: what does it orthogonalize, and how far does it move?"""

import inspect
import math
from typing import Any
from unittest import mock

import torch
from emerging_optimizers.orthogonalized_optimizers import muon_utils

from twinrun.harness.meta_values import LANES, MetaValues

_OPTIONS = ("steps", "coefficient_type", "custom_coefficient_sets", "eps")


def trace_step(optimizer: torch.optim.Optimizer, group: dict[str, Any], held: torch.Tensor) -> dict[str, Any]:
    """Take a first step on `held`, with a gradient of ones, a learning rate of 1 and no weight decay.

    Newton-Schulz is recorded, not run. A matrix's scale is how far the weight moves for each unit that
    Newton-Schulz returns for it. Where nothing is orthogonalized, the scale is how far the weight moves.
    """
    values, signature = MetaValues(), inspect.signature(muon_utils.newton_schulz)
    calls: list[dict[str, Any]] = []

    def newton_schulz(matrix: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
        call = signature.bind(matrix, *arguments, **options)
        call.apply_defaults()
        result = torch.empty_like(matrix)
        values[result] = (torch.arange(LANES, device="cpu") == len(calls) % LANES).double()
        calls.append({**call.arguments, "precision": torch.get_float32_matmul_precision()})
        return result

    held.grad = torch.empty_like(held)
    values[held], values[held.grad] = 0.0, 1.0
    alone = [{**group, "params": [held], "lr": 1.0, "weight_decay": 0.0}]
    with (
        mock.patch.object(muon_utils, "newton_schulz", newton_schulz),
        mock.patch.object(optimizer, "param_groups", alone),
        values,
    ):
        optimizer.step()
    if values.exchanges:
        raise NotImplementedError(f"it calls {', '.join(sorted(values.exchanges))} among ranks")
    moved = [None if math.isnan(lane) else -lane for lane in values[held].tolist()]
    state = [value for value in optimizer.state[held].values() if torch.is_tensor(value) and value.is_meta]
    return {
        "matrices": [_matrix(call, moved[index % LANES]) for index, call in enumerate(calls)],
        "step": None if calls else moved[0],
        "newton_schulz": {key: calls[0][key] for key in (*_OPTIONS, "precision")} if calls else {},
        "state_dtypes": sorted({str(value.dtype).removeprefix("torch.") for value in state}),
    }


def _matrix(call: dict[str, Any], scale: float | None) -> dict[str, Any]:
    *batch, rows, columns = call["x"].shape
    shape = [rows, columns]
    # Given a group, the ranks orthogonalize one matrix together, each holding a slice of its long side.
    if call["tp_group"] is not None:
        is_transposed = rows > columns if call["transpose"] is None else call["transpose"]
        shape[0 if is_transposed else 1] *= call["tp_group"].size()
    return {"shape": shape, "count": math.prod(batch), "scale": scale}
