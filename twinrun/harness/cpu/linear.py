"""Transformer Engine's linear layers, with its parameter names and its tags.

The tags (`tensor_model_parallel`, `partition_dim`, `partition_stride`, `sequence_parallel`) decide how
Megatron reduces, clips and orthogonalizes each parameter.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch.nn import Parameter

from twinrun.harness.cpu import collectives, matmul, norms
from twinrun.harness.cpu.lacking import lacks, refuse_options
from twinrun.harness.cpu.module import Module, forked

_DEFAULT_INIT_SD = 0.023


class _LinearLayer(Module):
    def __init__(
        self,
        suffixes: Sequence[str],
        in_features: int,
        out_features: int,
        *,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: Callable[[torch.Tensor], Any] | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: Literal["column", "row"] | None = None,
        device: str = "cuda",
        delay_wgrad_compute: bool = False,
        ub_name: str | None = None,
        **others: object,
    ) -> None:
        refuse_options("Transformer Engine's linear layers", **others)
        super().__init__()
        self.tp_group, self.tp_size = tp_group, tp_size if tp_group is None else tp_group.size()
        self.parallel_mode, self.sequence_parallel = parallel_mode, sequence_parallel and self.tp_size > 1
        self.in_features = self._share(in_features) if parallel_mode == "row" else in_features
        self.out_features = self._share(out_features) if parallel_mode == "column" else out_features
        self.use_bias, self.return_bias, self.apply_bias = bias, return_bias, bias and not return_bias
        self.fuse_wgrad_accumulation, self.save_original_input = fuse_wgrad_accumulation, False
        self.weight_names = [f"weight{suffix}" for suffix in suffixes]
        self.bias_names = [f"bias{suffix}" for suffix in suffixes]
        self._handover = matmul.WeightGradients(fuse_wgrad_accumulation, delay_wgrad_compute)
        self._after_delayed_gradients: list[Callable[[], None]] = []
        self._add_leading_parameters(params_dtype, device)

        stream = rng_tracker_name or getattr(self, "rng_tracker_name", None)
        for weight_name, bias_name in zip(self.weight_names, self.bias_names, strict=True):
            weight = Parameter(
                torch.empty(self.out_features, self.in_features, dtype=params_dtype, device=device)
            )
            with forked(get_rng_state_tracker, stream):
                (init_method or _default_init)(weight)
            if delay_wgrad_compute:
                vars(weight)["skip_backward_post_hook"] = True
            setattr(self, weight_name, weight)
            zeros = torch.zeros(self.out_features * bias, dtype=params_dtype, device=device)
            setattr(self, bias_name, Parameter(zeros) if bias else zeros)

    def need_backward_dw(self) -> bool:
        return self._handover.are_delayed

    def backward_dw(self) -> None:
        if self.need_backward_dw():
            self._handover.waiting.popleft()()
            for hook in self._after_delayed_gradients:
                hook()

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], None]) -> None:
        self._after_delayed_gradients.append(hook)

    def _add_leading_parameters(self, dtype: torch.dtype | None, device: str) -> None:
        """Register the parameters that come before the weight.

        The order of a layer's parameters decides their places in Megatron's buffers.
        """

    def _tag(self) -> None:
        weight, bias = self.get_parameter("weight"), getattr(self, self.bias_names[0])
        # Even where the layer is not parallel. Megatron's wrappers correct that.
        _tag_as_cut(weight, axis=int(self.parallel_mode == "row"))
        if self.use_bias and self.parallel_mode == "column":
            _tag_as_cut(bias, axis=0)
        elif self.use_bias and self.parallel_mode == "row":
            vars(bias)["sequence_parallel"] = self.sequence_parallel

    def _share(self, features: int) -> int:
        if features % self.tp_size:
            raise ValueError(f"{features} features cannot be divided among {self.tp_size} ranks.")
        return features // self.tp_size

    def _handover_of_a_pass(self, is_first_microbatch: bool | None) -> matmul.WeightGradients:
        return dataclasses.replace(self._handover, overwrite=bool(is_first_microbatch))

    def _linear(self, hidden: torch.Tensor, is_first_microbatch: bool | None) -> Any:
        is_cut = self.tp_size > 1
        if is_cut and self.parallel_mode == "column":
            spread = collectives.gathered if self.sequence_parallel else collectives.shared
            hidden = spread(hidden, self.tp_group)
        weight, bias = self.get_parameter("weight"), getattr(self, self.bias_names[0])
        handover = self._handover_of_a_pass(is_first_microbatch)
        output = matmul.products(hidden, [weight], [hidden.shape[:-1].numel()], handover)
        if is_cut and self.parallel_mode == "row":
            join = collectives.summed_and_scattered if self.sequence_parallel else collectives.summed
            output = join(output.to(hidden.dtype), self.tp_group)
        # A copy, since Megatron frees or overwrites a layer's output.
        output = (output.float() + bias.float() if self.apply_bias else output).to(hidden.dtype, copy=True)
        return (output, bias) if self.return_bias else output


class Linear(_LinearLayer):
    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__([""], in_features, out_features, **options)
        self._tag()

    def forward(self, hidden: torch.Tensor, is_first_microbatch: bool | None = None) -> Any:
        return self._linear(hidden, is_first_microbatch)


class LayerNormLinear(_LinearLayer):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        normalization: Literal["LayerNorm", "RMSNorm"] = "LayerNorm",
        zero_centered_gamma: bool = False,
        **options: Any,
    ) -> None:
        self.eps, self.normalization, self.zero_centered_gamma = eps, normalization, zero_centered_gamma
        super().__init__([""], in_features, out_features, **options)
        self._tag()

    def forward(self, hidden: torch.Tensor, is_first_microbatch: bool | None = None) -> Any:
        weight, bias = self.layer_norm_weight, self.layer_norm_bias
        normalized = norms.normalized(hidden, weight, bias, self.eps, self.zero_centered_gamma)
        return self._linear(normalized, is_first_microbatch)

    def _add_leading_parameters(self, dtype: torch.dtype | None, device: str) -> None:
        def filled(value: float) -> Parameter:
            return norms.norm_parameter(
                self.in_features, value, dtype=dtype, device=device, sequence_parallel=self.sequence_parallel
            )

        self.layer_norm_weight = filled(0.0 if self.zero_centered_gamma else 1.0)
        self.layer_norm_bias = None if self.normalization == "RMSNorm" else filled(0.0)


class GroupedLinear(_LinearLayer):
    """One weight for each of a rank's experts. Megatron's dispatcher does all the communication.

    Transformer Engine leaves these weights without tags.
    """

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        **options: Any,
    ) -> None:
        # Megatron passes these two only to a layer that names them, and would otherwise ignore its flags.
        options |= {
            "single_grouped_weight": single_grouped_weight,
            "single_grouped_bias": single_grouped_bias,
        }
        super().__init__(list(map(str, range(num_gemms))), in_features, out_features, **options)
        self.num_gemms, self.single_grouped_weight, self.single_grouped_bias = num_gemms, False, False
        if self.tp_size > 1:
            lacks("tensor parallelism inside GroupedLinear")

    def forward(self, hidden: torch.Tensor, m_splits: Any, is_first_microbatch: bool | None = None) -> Any:
        rows = list(map(int, m_splits))
        weights = [getattr(self, name) for name in self.weight_names]
        biases = [getattr(self, name) for name in self.bias_names]
        output = matmul.products(hidden, weights, rows, self._handover_of_a_pass(is_first_microbatch))
        if self.apply_bias:
            by_row = [bias.float().expand(count, -1) for bias, count in zip(biases, rows, strict=True)]
            output = output + torch.cat(by_row)
        output = output.to(hidden.dtype, copy=True)
        return (output, biases) if self.return_bias else output


def _tag_as_cut(parameter: torch.Tensor, *, axis: int) -> None:
    vars(parameter).update(tensor_model_parallel=True, partition_dim=axis, partition_stride=1)


def _default_init(weight: torch.Tensor) -> None:
    torch.nn.init.normal_(weight, std=_DEFAULT_INIT_SD)
