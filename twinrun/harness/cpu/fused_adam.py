"""Transformer Engine's FusedAdam. Unlike torch's it counts steps by group, as Megatron saves them."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from twinrun.harness.cpu.lacking import lacks, refuse_options

_MOMENTS = ("exp_avg", "exp_avg_sq")


class FusedAdam(torch.optim.Optimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        master_weight_dtype: torch.dtype = torch.float32,
        **others: object,
    ) -> None:
        refuse_options("Transformer Engine's FusedAdam", **others)
        if narrow := {exp_avg_dtype, exp_avg_sq_dtype, master_weight_dtype} - {torch.float32}:
            lacks(f"Transformer Engine's FusedAdam with its state in {narrow.pop()}")
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**settings, "bias_correction": bias_correction})
        self.adam_w_mode = int(adam_w_mode)

    def initialize_state(self, parameter: torch.Tensor, store_param_remainders: bool = False) -> None:
        self.state[parameter] = {name: torch.zeros_like(parameter, dtype=torch.float32) for name in _MOMENTS}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        # A group that is empty on this rank counts the step too, so that all ranks save the same count.
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for parameter in group["params"]:
                if not self.state[parameter]:
                    self.initialize_state(parameter)
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad.float(), group)

    def _update(self, parameter: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        (beta1, beta2), rate, decay = group["betas"], float(group["lr"]), group["weight_decay"]
        mean, square = (self.state[parameter][name] for name in _MOMENTS)
        if not self.adam_w_mode:
            gradient = gradient + decay * parameter
        mean.mul_(beta1).add_(gradient, alpha=1 - beta1)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        steps = int(group["step"]) if group["bias_correction"] else math.inf
        update = mean / (1 - beta1**steps) / ((square / (1 - beta2**steps)).sqrt() + group["eps"])
        if self.adam_w_mode:
            update = update + decay * parameter
        parameter.add_(update, alpha=-rate)
