"""Turn an arm into one that the built-in trainer can build here, and say what that leaves out.

A recipe for Megatron's own script names data, a tokenizer and GPU kernels that a laptop does not have.
"""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import yaml

from twinrun.configs.schema import Config, Trainer
from twinrun.launch.plan import first_runs
from twinrun.spec import Flags, RunSpec

STAND_IN_VOCABULARY = 32768

_SURROUNDINGS = re.compile(
    r"(.*-)?data-(args-|cache-)?path|mock-data|split|(vocab|merge)-file|(tokenizer|tiktoken|wandb|profile).*"
    r"|.*tensorboard.*|load|save|pretrained-checkpoint|finetune|exit-.*|async-save|use-checkpoint-args"
    r"|use-persistent-ckpt-worker|enable-ft-package|non-persistent-.*"
)
_NEEDS_TRANSFORMER_ENGINE = re.compile(
    r"transformer-impl|(no-)?fp[48]-.*|first-last-layers-bf16|.*-mxfp8-.*|tp-comm-.*|moe-grouped-gemm"
    r"|moe-(permute|router)-fusion|attention-backend|use-flash-attn|.*cuda-graph.*|cross-entropy-.*fusion.*"
    r"|use-precision-aware-optimizer|(main-(grads|params)|exp-avg(-sq)?)-dtype|delay-wgrad-compute"
    r"|use-transformer-engine-op-fuser|moe-(enable-deepep|flex-dispatcher-backend)"
)
# Megatron's own layers refuse these, which move activations about and change no weight's shape.
_MOVES_ACTIVATIONS = ("sequence-parallel", "context-parallel-size", "cp-comm-type")
_OWN_LAYERS: Flags = yaml.safe_load((files("twinrun.configs") / "own_layers.yaml").read_bytes())
_OWN_LOOP: Flags = {
    "tokenizer-type": "NullTokenizer",
    "use-cpu-initialization": True,
    "rerun-mode": "disabled",
    "no-check-for-nan-in-loss-and-grad": True,
    "no-one-logger": True,
}


@dataclass(frozen=True)
class Portable:
    runs: list[RunSpec]
    not_checked: list[str]
    missing: list[str]
    """The flags that asked for Transformer Engine and were left out."""


def arms_here(config: Config, **changes: Any) -> list[RunSpec]:
    """Both arms with `changes` to the config, whether or not their script and data are on this machine."""
    if config.trainer.name != "megatron":
        return list(first_runs(dataclasses.replace(config, **changes)))
    trainer = Trainer(name="builtin", flags=config.trainer.flags)
    runs = first_runs(dataclasses.replace(config, **changes, trainer=trainer, branch_from=None, steps=None))
    return [dataclasses.replace(run, trainer="megatron") for run in runs]


def portable(runs: Sequence[RunSpec]) -> Portable:
    """Arms of the built-in trainer come back as they are: their flags already say what would run here."""
    if all(run.trainer == "builtin" for run in runs):
        return Portable(list(runs), [], [])
    not_checked = ["Your script, its data, its tokenizer and the weights that it starts from."]
    flags = [_without(run.flags, _SURROUNDINGS) | _OWN_LOOP for run in runs]
    if not all("vocab-size" in each or "padded-vocab-size" in each for each in flags):
        not_checked.append(
            f"The vocabulary's size, which only the tokenizer knows: {STAND_IN_VOCABULARY} stood in. "
            "Add +flags.vocab-size=N."
        )
    flags = [{"vocab-size": each.get("padded-vocab-size", STAND_IN_VOCABULARY), **each} for each in flags]

    left_out: list[str] = []
    if runs[0].device == "cpu":
        asked, flags = flags, [_with_own_layers(each) for each in flags]
        pairs = zip(asked, flags, strict=True)
        left_out = sorted({name for old, new in pairs for name in old if new.get(name) != old[name]})
        if left_out or any("transformer-impl" not in each for each in asked):
            without = f", without {_listed(left_out)}" if left_out else ""
            not_checked.append(f"Transformer Engine's layers: Megatron's own stood in{without}.")
    if erased := sorted(_differing(*(run.flags for run in runs)) - _differing(*flags)):
        not_checked.append(f"The arms' difference in {_listed(erased)}, which had to be left out.")
    return Portable(
        [
            dataclasses.replace(run, flags=own, trainer="builtin")
            for run, own in zip(runs, flags, strict=True)
        ],
        not_checked,
        [name for name in left_out if _NEEDS_TRANSFORMER_ENGINE.fullmatch(name)],
    )


def _differing(baseline: Flags, candidate: Flags) -> set[str]:
    return {name for name in baseline | candidate if baseline.get(name) != candidate.get(name)}


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"--{name}" for name in names)


def _with_own_layers(flags: Flags) -> Flags:
    kept = _without(flags, _NEEDS_TRANSFORMER_ENGINE)
    if kept.get("moe-token-dispatcher-type") == "flex":
        kept["moe-token-dispatcher-type"] = "alltoall"
    return {name: value for name, value in kept.items() if name not in _MOVES_ACTIVATIONS} | _OWN_LAYERS


def _without(flags: Flags, names: re.Pattern[str]) -> Flags:
    return {name: value for name, value in flags.items() if not names.fullmatch(name)}
