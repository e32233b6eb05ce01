"""Small language models in many regimes, each trained from a nudged init and from other weights."""

import pydoc_data.topics
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

CONTEXT, WIDTH, EVALUATIONS = 16, 32, 50
NUDGED, OTHER_WEIGHTS = 4, 2


@dataclass(frozen=True)
class Regime:
    optimizer: str
    lr: float
    batch: int
    steps: int
    precision: str = "fp32"
    corpus: int = 400_000
    """Bytes of training text. A small corpus is repeated, and learnt by heart."""
    decay: bool = True


REGIMES = [
    Regime("adam", 3e-3, 8, 100),
    Regime("adam", 3e-3, 8, 1000),
    Regime("adam", 3e-2, 8, 400),
    Regime("adam", 3e-2, 64, 300),
    Regime("adam", 3e-2, 256, 100),
    Regime("adam", 1e-2, 2, 600, decay=False),
    Regime("adam", 3e-3, 8, 300, "bf16"),
    Regime("adam", 3e-2, 32, 200, "bf16"),
    Regime("adam", 1e-2, 32, 500, corpus=2000),
    Regime("sgd", 0.3, 8, 400),
    Regime("sgd", 0.3, 64, 200, decay=False),
    Regime("sgd", 0.3, 8, 200, "bf16"),
    Regime("muon", 2e-2, 8, 300),
    Regime("muon", 5e-2, 64, 200),
    Regime("muon", 2e-2, 16, 100, "bf16"),
    Regime("muon", 5e-2, 128, 100, decay=False),
]


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(128, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, 0.0, batch_first=True, norm_first=True)
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.block(self.tokens(text[:, :-1]) + self.places.weight, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).float().flatten(0, 1), text[:, 1:].flatten())


def train(regime: Regime, init: int, nudge: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the training loss of each step, and the validation losses. Every run reads the same batches."""
    text = torch.tensor(list("".join(pydoc_data.topics.topics.values()).encode("ascii", "ignore")))
    rows = text[: regime.corpus].unfold(0, CONTEXT + 1, 1)
    held_out = text[-32 * (CONTEXT + 1) :].view(32, -1)
    torch.manual_seed(init)
    model = Model()
    torch.manual_seed(1000 + nudge)
    with torch.no_grad():
        for weight in model.parameters():
            weight *= 1 + (1e-7 if regime.precision == "fp32" else 1e-4) * torch.randn_like(weight)
    optimizers = _optimizers(model, regime)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / 10, 1 - 0.9 * regime.decay * step / regime.steps)
        )
        for optimizer in optimizers
    ]
    order, losses, validation = torch.Generator().manual_seed(0), [], []
    for step in range(1, regime.steps + 1):
        with torch.autocast("cpu", enabled=regime.precision == "bf16"):
            loss = model(rows[torch.randint(len(rows), (regime.batch,), generator=order)])
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for stepped in (*optimizers, *schedules):
            stepped.step()
        losses.append(loss.item())
        if step % (regime.steps // EVALUATIONS) == 0:
            with torch.no_grad():
                validation.append(model(held_out).item())
    return np.array(losses), np.array(validation)


def _optimizers(model: Model, regime: Regime) -> list[torch.optim.Optimizer]:
    if regime.optimizer == "sgd":
        return [torch.optim.SGD(model.parameters(), regime.lr, momentum=0.9)]
    if regime.optimizer == "adam":
        return [torch.optim.AdamW(model.parameters(), regime.lr, fused=True)]
    matrices = {weight: None for weight in model.block.parameters() if weight.ndim == 2}
    rest = [weight for weight in model.parameters() if weight not in matrices]
    return [torch.optim.Muon(list(matrices), regime.lr), torch.optim.AdamW(rest, 1e-2, fused=True)]


def train_all() -> dict[str, np.ndarray]:
    """Train every regime. Each array has the nudged runs first, and then those from other weights."""
    torch.set_num_threads(1)
    curves = {}
    for index, regime in enumerate(REGIMES):
        starts = [(0, nudge) for nudge in range(NUDGED)] + [(1 + init, 0) for init in range(OTHER_WEIGHTS)]
        losses, validation = zip(*(train(regime, *start) for start in starts), strict=True)
        curves |= {f"training {index}": np.array(losses), f"validation {index}": np.array(validation)}
    return curves
