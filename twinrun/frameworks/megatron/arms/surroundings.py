"""Take a recipe away from its data, its tokenizer and its cluster's services, which are not here."""

import dataclasses
import math
import re
from collections.abc import Sequence
from pathlib import Path

from twinrun.formats.spec import Flags, RunSpec, Source
from twinrun.frameworks.megatron.arms import corpus, flags, parallelism, releases

STAND_IN_VOCABULARY = 32768

_SURROUNDINGS = re.compile(
    r"(.*-)?data-(args-|cache-)?path|mock-data|split|per-dataset-sequences-path|object-storage-cache-path"
    r"|(vocab|merge)-file|(.*-)?(tokenizer|tiktoken).*|vocab-extra-ids|fim-.*|sft|no-mmap-bin-files"
    r"|dataloader-(type|fast-cache-load|defer-npy-index-mmap)|num-workers|num-dataset-builder-threads"
    r"|eval-.*|full-validation|multiple-validation-sets|phase-transition-iterations"
    r"|(wandb|profile).*|.*tensorboard.*|log-(progress|straggler)|record-memory-history|check-weight-hash.*"
    r"|load|save|save-.*|pretrained-checkpoint|finetune|exit-.*|use-checkpoint-args|non-persistent-.*"
    r"|async-.*|use-persistent-ckpt-worker|verify-integrity|enable-ft-package|error-injection-.*|rerun-mode"
)
_DEFAULT_VOCABULARY_STEP = 128


def without(arm_flags: Flags) -> Flags:
    kept = {name: value for name, value in arm_flags.items() if not _SURROUNDINGS.fullmatch(name)}
    return kept | ({"seed": flags.MEGATRON_DEFAULT_SEED} if arm_flags.get("seed") == flags.UNKNOWN else {})


def knows_vocabulary(arms: Sequence[Flags]) -> bool:
    return all(_vocabulary(arm_flags) for arm_flags in arms)


def with_vocabulary(arms: Sequence[Flags]) -> list[Flags]:
    """Give each arm a `vocab-size`. Where only the tokenizer knows it, take one that neither arm pads."""
    step = math.lcm(*map(vocabulary_step, arms))
    stand_in = -(-STAND_IN_VOCABULARY // step) * step
    return [{**arm_flags, "vocab-size": _vocabulary(arm_flags) or stand_in} for arm_flags in arms]


def vocabulary_step(arm_flags: Flags) -> int:
    """Return the number to a multiple of which Megatron pads the vocabulary."""
    step = flags.count(arm_flags, "make-vocab-size-divisible-by", _DEFAULT_VOCABULARY_STEP)
    return step * flags.count(arm_flags, parallelism.TENSOR)


def on_text(arm_flags: Flags, text: Source) -> Flags:
    """Return the flags that train on this text in place of the arm's data. The arm needs a `vocab-size`."""
    return without(arm_flags) | {
        "tokenizer-type": "NullTokenizer",
        "data-path": corpus.indexed(text, flags.count(arm_flags, "vocab-size")),
        "split": "100,0,0",
        "num-workers": 0,
        "eval-iters": 0,
        "eval-interval": 10**9,
        "rerun-mode": "disabled",
        "no-one-logger": True,
    }


def with_exact_vocabulary(run: RunSpec) -> RunSpec:
    """Correct `vocab-size` for the null tokenizer's extra token, where we chose the run's tokenizer."""
    if not releases.counts_a_token_more(Path(run.code.path)):
        return run
    return dataclasses.replace(
        run, flags=run.flags | {"vocab-size": flags.count(run.flags, "vocab-size") - 1}
    )


def _vocabulary(arm_flags: Flags) -> int | None:
    known = (
        name
        for name in ("vocab-size", "padded-vocab-size")
        if arm_flags.get(name, flags.UNKNOWN) != flags.UNKNOWN
    )
    return next((flags.count(arm_flags, name) for name in known), None)
