"""The norms of Transformer Engine and Apex. They compute in fp32, as those kernels do."""

import torch
from torch.nn import Parameter, functional

from twinrun.harness.cpu.module import Module


def normalized(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, eps: float, is_zero_centred: bool
) -> torch.Tensor:
    """Apply LayerNorm where there is a bias, and otherwise RMSNorm."""
    gain = weight.float() + is_zero_centred
    if bias is None:
        return functional.rms_norm(hidden.float(), gain.shape, gain, eps).to(hidden.dtype)
    return functional.layer_norm(hidden.float(), gain.shape, gain, bias.float(), eps).to(hidden.dtype)


def norm_parameter(
    size: int, value: float, *, dtype: torch.dtype | None, device: str, sequence_parallel: bool | None
) -> Parameter:
    parameter = Parameter(torch.full((size,), value, dtype=dtype, device=device))
    if sequence_parallel is not None:
        vars(parameter)["sequence_parallel"] = sequence_parallel
    return parameter


class _Norm(Module):
    _has_bias: bool

    def __init__(
        self,
        normalized_shape: int,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        device: str = "cuda",
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma

        def filled(value: float) -> Parameter:
            return norm_parameter(
                normalized_shape,
                value,
                dtype=params_dtype,
                device=device,
                sequence_parallel=sequence_parallel,
            )

        self.weight = filled(0.0 if zero_centered_gamma else 1.0)
        if self._has_bias:
            self.bias = filled(0.0)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        bias = self.bias if self._has_bias else None
        return normalized(hidden, self.weight, bias, self.eps, self.zero_centered_gamma)


class LayerNorm(_Norm):
    _has_bias = True


class RMSNorm(_Norm):
    _has_bias = False


class FusedLayerNormAffineFunction:
    """Apex's, without which Megatron's own layers refuse sequence parallelism."""

    @staticmethod
    def forward(
        hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, shape: torch.Size, eps: float
    ) -> torch.Tensor:
        return normalized(hidden, weight, bias, eps, is_zero_centred=False)

    apply = forward
