"""Read from the gradient of the logits which tokens are trained on, with what label and weight.

Under cross-entropy a token's gradient is w (softmax - onehot). So its label is where that is least, and the
weight w shows every mask and division, wherever the trainer does them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .batch import digest
from .sketch import column_signs, mixed, projected, token_signs

SIZE = 16
"""The rows and columns of an output's sketch."""
_TOKEN_SIGNS = 32
_PAIR = 6
# A token that the model predicts more surely than this has too small a gradient to measure its weight.
_LEAST_ERROR = 1e-3
_UNEXPLAINED = 0.03
_EXPLAINED_SHARE = 0.75


class Logits:
    """What is kept of an output that may be the logits, in place of the output itself."""

    def __init__(self, rows: torch.Tensor) -> None:
        self._probabilities = projected(rows, SIZE, softmax=True)
        self._likeliest = rows.argmax(1)

    def targets(self, gradient: torch.Tensor, is_trained: torch.Tensor) -> tuple[Any, Any] | None:
        """Return each token's label and weight, or None if the loss is not a cross-entropy of these."""
        least, labels = gradient.min(1)
        # Where a probability has rounded to 1, no part of the gradient is negative.
        labels = torch.where(least < 0, labels, self._likeliest)
        expected = self._probabilities - column_signs(gradient.shape[1], SIZE, gradient.device)[labels]
        found, squares = projected(gradient, SIZE), expected.square().sum(1)
        weights = (found * expected).sum(1) / squares
        left = (found / weights[:, None] - expected).square().sum(1)
        is_measured = is_trained & (squares > SIZE * _LEAST_ERROR**2)
        fits = is_measured & (weights > 0) & (left < _UNEXPLAINED**2 * squares)
        if fits.sum() <= _EXPLAINED_SHARE * is_measured.sum():
            return None
        return labels, torch.where(fits, weights, weights[fits].median())


@dataclass(frozen=True)
class TrainedTokens:
    """The tokens of one forward pass."""

    keys: torch.Tensor
    is_trained: torch.Tensor
    targets: tuple[torch.Tensor, torch.Tensor] | None
    """The label and the weight of each."""


def summary(passes: Sequence[TrainedTokens]) -> dict[str, Any]:
    """Sum a step's tokens into what `Tokens` of `twinrun/formats/recording.py` describes."""
    keys = torch.cat([tokens.keys.flatten()[tokens.is_trained] for tokens in passes])
    found: dict[str, Any] = {"inputs": digest(keys).tolist()}
    trained = [tokens for tokens in passes if tokens.is_trained.any()]
    known = [(tokens, *tokens.targets) for tokens in trained if tokens.targets]
    if not known or len(known) < len(trained):
        return found
    pairs = mixed(keys, _PAIR) + torch.cat([labels[tokens.is_trained] for tokens, labels, _ in known])
    weights = torch.cat([weights[tokens.is_trained] for tokens, _, weights in known]).cpu().double()
    signs = token_signs(pairs, _TOKEN_SIGNS).cpu().double()
    found["targets"] = {
        "digest": digest(pairs).tolist(),
        "signs": signs.sum(0).tolist(),
        "weighted_signs": (weights @ signs).tolist(),
        "total_weight": weights.sum().item(),
        "least_weight": weights.min().item(),
        "greatest_weight": weights.max().item(),
        "labels_ahead": {
            ahead: torch.stack([_labels_ahead(tokens, labels, ahead) for tokens, labels, _ in known])
            .sum(0)
            .tolist()
            for ahead in (-1, 0, 1, 2)
        },
    }
    return found


def _labels_ahead(tokens: TrainedTokens, labels: torch.Tensor, ahead: int) -> torch.Tensor:
    """Count the labels that equal the input so many places on, and those that have such an input."""
    keys = tokens.keys
    within = slice(max(-ahead, 0), max(keys.shape[-1] - ahead, 0))
    is_trained = tokens.is_trained.view(keys.shape)[..., within]
    is_equal = (labels.view(keys.shape) == keys.roll(-ahead, -1))[..., within]
    return torch.stack([(is_equal & is_trained).sum(), is_trained.sum()])
