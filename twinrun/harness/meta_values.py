"""Follow numbers through code that runs on the meta device, where tensors have shapes and no values.

Each tensor is taken to hold one number throughout. Arithmetic is repeated on that number, and moving data
keeps it. The number is a vector of independent lanes, so that the parts of a joined tensor stay apart.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

LANES = 256

_MOVES = frozenset({"_to_copy", "cat", "clone", "constant_pad_nd", "mean", "stack"})
_FILLS = {"zeros_like": 0.0, "zeros": 0.0, "zero_": 0.0, "ones_like": 1.0, "ones": 1.0}
_GATHERS = frozenset({"allgather_", "_allgather_base_"})


class MetaValues(TorchDispatchMode):
    """While active, tracks each meta tensor's number. It is NaN after an operation that is not known here."""

    def __init__(self) -> None:
        super().__init__()
        self._by_storage: dict[torch.UntypedStorage, torch.Tensor] = {}
        self.exchanges: set[str] = set()
        """Collectives, other than all-gather, whose other ends one rank cannot see."""

    def __getitem__(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._by_storage.get(tensor.untyped_storage(), _lanes(math.nan))

    def __setitem__(self, tensor: torch.Tensor, value: torch.Tensor | float) -> None:
        self._by_storage[tensor.untyped_storage()] = _lanes(value) if isinstance(value, float) else value

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if func.namespace == "c10d":
            if name not in _GATHERS:
                self.exchanges.add(name.strip("_"))
                return result
            for received in _meta(args[0]):
                self[received] = self[_meta(args[1])[0]]
        elif not func.is_view:
            for output in _meta(result):
                self[output] = self._value(func, name, args, kwargs, output)
        return result

    def _value(
        self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], output: torch.Tensor
    ) -> torch.Tensor:
        if name in _FILLS:
            return _lanes(_FILLS[name])
        if name == "copy_":
            is_partial = output.nbytes < output.untyped_storage().nbytes()
            return self._joined(_meta(args[:2] if is_partial else args[1]))
        if name in _MOVES:
            return self._joined(_meta(args))
        if name == "linalg_vector_norm":
            return self[args[0]].abs() * math.sqrt(args[0].numel() / output.numel())
        # Torch tags only some of the elementwise operations that work in place.
        if torch.Tag.pointwise in func.tags or name == "lerp_":
            args, kwargs = tree_map_only(torch.Tensor, self._operand, (args, kwargs))
            return torch.as_tensor(func(*args, **kwargs))
        return _lanes(math.nan)

    def _operand(self, tensor: torch.Tensor) -> torch.Tensor:
        return self[tensor].clone() if tensor.is_meta else tensor

    def _joined(self, parts: list[torch.Tensor]) -> torch.Tensor:
        """Return, in each lane, the number of the part that is largest there."""
        values = torch.stack([_lanes(math.nan), *(self[part] for part in parts)])
        return values.gather(0, values.abs().nan_to_num(-1).argmax(0, keepdim=True))[0]


def _lanes(value: float) -> torch.Tensor:
    return torch.full((LANES,), value, dtype=torch.float64, device="cpu")


def _meta(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.is_meta]
