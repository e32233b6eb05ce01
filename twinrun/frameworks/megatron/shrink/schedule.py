"""A short training on small batches, in which a small model learns enough for a fault to show."""

import math
from collections.abc import Sequence
from typing import Any

from twinrun.formats.spec import Flags
from twinrun.frameworks.megatron.arms import flags, parallelism

_STEPS, _LEAST_BATCH, _MOST_MICRO_BATCH = 100, 16, 4
# Those of the tiny model, which has the same width.
_MUON_RATE, _OTHER_RATE = 1e-2, 3e-3
_RATES = ("lr", "min-lr", "lr-warmup-init", "decoupled-lr", "decoupled-min-lr")
_LENGTHS = (
    *("train-samples", "lr-decay-iters", "lr-decay-samples", "iterations-to-skip"),
    *("rampup-batch-size", "step-batch-size-schedule"),
)
_WARM_UPS = ("lr-warmup-fraction", "lr-warmup-iters", "lr-warmup-samples")
_LAST_DECAYS = ("lr-wsd-decay-iters", "lr-wsd-decay-samples")
# Megatron's first scale overflows fp16, and the steps that it takes to come down are skipped.
_LOSS_SCALE = 1024


def shrunken(arms: Sequence[Flags], world_sizes: Sequence[int], steps: int | None) -> list[Flags]:
    """Return each arm's flags with a short schedule, a small batch and a higher learning rate."""
    micro_batches = _micro_batches(arms)
    batch_multiples = [
        size * world_size // flags.model_ranks(arm) * _micro_batches_at_once(arm)
        for arm, size, world_size in zip(arms, micro_batches, world_sizes, strict=True)
    ]
    step = math.lcm(*batch_multiples)
    batch = -(-_LEAST_BATCH // step) * step
    rate = _MUON_RATE if "muon" in str(arms[0].get("optimizer")) else _OTHER_RATE
    # One factor for both arms keeps any difference in their rates.
    factor = max(1.0, rate / old) if (old := float(str(arms[0].get("lr", 0)))) else 1.0
    return [
        flags.without_unset(
            arm
            | _schedule_flags(arm, steps or _STEPS, factor)
            | {"global-batch-size": batch, "micro-batch-size": size}
        )
        for arm, size in zip(arms, micro_batches, strict=True)
    ]


def _micro_batches(arms: Sequence[Flags]) -> list[int]:
    """Choose one micro-batch size for both arms, unless they differ in it."""
    sizes = [flags.count(arm, "micro-batch-size", _MOST_MICRO_BATCH) for arm in arms]
    if len(set(sizes)) == 1:
        return [_MOST_MICRO_BATCH] * len(sizes)
    return [_MOST_MICRO_BATCH if size == max(sizes) else min(size, _MOST_MICRO_BATCH // 2) for size in sizes]


def _micro_batches_at_once(arm: Flags) -> int:
    """Count the micro-batches that fill the pipeline, and at least two, so that gradients accumulate."""
    stages = flags.count(arm, parallelism.PIPELINE)
    return max(2, flags.count(arm, "microbatch-group-size-per-virtual-pipeline-stage", stages))


def _schedule_flags(arm: Flags, steps: int, factor: float) -> dict[str, Any]:
    changes: dict[str, Any] = dict.fromkeys((*_LENGTHS, *_WARM_UPS, *_LAST_DECAYS))
    changes |= {name: float(f"{float(str(arm[name])) * factor:.6g}") for name in _RATES if name in arm}
    if any(map(arm.get, _WARM_UPS)):
        changes["lr-warmup-fraction"] = 0.1
    if arm.keys() & _LAST_DECAYS:
        changes["lr-wsd-decay-iters"] = max(1, steps // 5)
    if "fp16" in arm and "loss-scale" not in arm:
        changes["initial-loss-scale"] = _LOSS_SCALE
    return changes | {"train-iters": steps}
