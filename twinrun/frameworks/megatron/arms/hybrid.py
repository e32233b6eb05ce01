"""Turn a GPTModel's flags into those of the HybridModel that should compute the same."""

from twinrun.errors import InputError
from twinrun.formats.spec import Flags
from twinrun.frameworks.megatron.arms import flags, parallelism
from twinrun.frameworks.megatron.arms.layer_lists import marks_by_layer

_SPEC = ["megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"]
# Each counts GPTModel's layers, or builds others than attention and an MLP.
_NOT_TRANSLATED = (
    *(*parallelism.PATTERNS, "spec", "mtp-num-layers", "linear-attention-freq", "no-rope-freq"),
    *("window-attn-skip-freq", "pipeline-model-parallel-layout", "num-layers-per-virtual-pipeline-stage"),
    *("num-virtual-stages-per-pipeline-rank", "decoder-first-pipeline-num-layers"),
    *("decoder-last-pipeline-num-layers", "multi-latent-attention"),
)


def as_hybrid(gpt: Flags) -> Flags:
    """Give each block an attention layer, and then a dense MLP or experts."""
    for name in gpt.keys() & _NOT_TRANSLATED:
        raise InputError(
            f"arm=hybrid cannot translate --{name}. Give the HybridModel's own flags instead, as in "
            "+arm.flags.hybrid-layer-pattern='*-*-' +arm.flags.num-layers=null."
        )
    blocks = flags.count(gpt, "num-layers")
    has_experts = marks_by_layer("moe-layer-freq", gpt.get("moe-layer-freq", 1), blocks)
    pattern = "".join("*E" if is_moe and "num-experts" in gpt else "*-" for is_moe in has_experts)
    kept = {name: value for name, value in gpt.items() if name not in ("num-layers", "moe-layer-freq")}
    return {**kept, "hybrid-layer-pattern": pattern, "spec": [*_SPEC]}
