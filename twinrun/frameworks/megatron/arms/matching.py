"""Refuse, before training, arms whose fingerprints are sure to differ."""

from collections.abc import Iterable, Iterator

from twinrun.errors import InputError
from twinrun.formats.megatron_settings import DECIDE_THE_DATA, without_unused
from twinrun.formats.spec import Settings
from twinrun.formats.store import FINGERPRINTS

# This loader deals out the data by rank.
_DECIDE_CYCLIC_DATA = (
    "micro_batch_size",
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "context_parallel_size",
)
_DECIDE_THE_SHAPE = ("num_layers", "hidden_size", "num_experts")


def check_shape(baseline: Settings, candidate: Settings) -> None:
    # Megatron loads each block of a GPTModel into two layers of a HybridModel, and checks their number.
    is_hybrid = [arm.get("hybrid_layer_pattern", "None") != "None" for arm in (baseline, candidate)]
    names = [name for name in _DECIDE_THE_SHAPE if name != "num_layers" or is_hybrid != [False, True]]
    check_equal("init", names, baseline, candidate)


def check_data(baseline: Settings, candidate: Settings) -> None:
    is_cyclic = baseline.get("dataloader_type") == "cyclic"
    check_equal("data", DECIDE_THE_DATA + _DECIDE_CYCLIC_DATA * is_cyclic, baseline, candidate)


def check_equal(fingerprint: str, names: Iterable[str], baseline: Settings, candidate: Settings) -> None:
    for name in differing(names, baseline, candidate):
        raise InputError(
            f"the arms would not {FINGERPRINTS[fingerprint]}, since {name} is {baseline[name]} in the "
            f"baseline and {candidate[name]} in the candidate. Set it for both arms, or add ablation=true to "
            "judge that change on held-out data."
        )


def differing(names: Iterable[str], baseline: Settings, candidate: Settings) -> Iterator[str]:
    # Two releases need not have the same settings.
    shared = without_unused(baseline).keys() & without_unused(candidate).keys()
    return (name for name in names if name in shared and baseline[name] != candidate[name])
