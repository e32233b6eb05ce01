"""Turn torch's dropout off in a run of `diff`, and note the rates that it would have had."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

# Each function's name for its rate, that argument's place, and its default.
_RATES = {
    "dropout": ("p", 1, 0.5),
    "scaled_dot_product_attention": ("dropout_p", 4, 0.0),
    "multi_head_attention_forward": ("dropout_p", 10, 0.0),
}


def turn_off(out: str) -> None:
    @functools.cache
    def note(rate: float) -> None:
        Path(out).mkdir(parents=True, exist_ok=True)
        Path(out, f"dropout-{rate}").touch()

    def at_rate_zero(function: Any, name: str, place: int, default: float) -> Any:
        @functools.wraps(function)
        def called(*arguments: Any, **options: Any) -> Any:
            if len(arguments) > place:
                rate, arguments = arguments[place], (*arguments[:place], 0.0, *arguments[place + 1 :])
            else:
                rate, options = options.get(name, default), {**options, name: 0.0}
            if rate and torch.is_grad_enabled():
                note(float(rate))
            return function(*arguments, **options)

        return called

    for function, rate in _RATES.items():
        setattr(functional, function, at_rate_zero(getattr(functional, function), *rate))
