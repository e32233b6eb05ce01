"""Faults and harmless changes for `diff`, planted in a temporary copy of the installed Megatron.

An edit is appended to one of Megatron's files and wraps a function there. A swap replaces one expression.
One copy holds them all, since every copy costs an import.
An arm switches an edit on through a flag that Megatron uses only as a label.
"""

import re
import shutil
import textwrap
from dataclasses import dataclass
from pathlib import Path

from twinrun.configs.compose import compose
from twinrun.frameworks.megatron.arms.pairs import first_runs
from twinrun.workflows.diff import diff

_SWITCH = '''
import functools

def is_planted(name):
    from megatron.training import global_vars
    return name in (getattr(global_vars._GLOBAL_ARGS, "app_tag_run_name", None) or "").split("+")

def planted(name, owner, attribute):
    """Call the decorated function, with the original first, in an arm that is labelled `name`."""
    namespace = owner if isinstance(owner, dict) else None
    original = namespace[attribute] if namespace else getattr(owner, attribute)

    def plant(edit):
        @functools.wraps(original)
        def switched(*args, **kwargs):
            return edit(original, *args, **kwargs) if is_planted(name) else original(*args, **kwargs)

        namespace.update({attribute: switched}) if namespace else setattr(owner, attribute, switched)

    return plant
'''

_EDITS = {
    "core/tensor_parallel/layers.py": """
        @planted("equal-shards", globals(), "_initialize_affine_weight_cpu")
        def _(draw, weight, rows, *args, **kwargs):
            if rows == 128:
                kwargs["rank"] = 0
            return draw(weight, rows, *args, **kwargs)
    """,
    "core/datasets/gpt_dataset.py": """
        @planted("unshifted-last-label", GPTDataset, "__getitem__")
        def _(read, dataset, index):
            sample = read(dataset, index)
            return {**sample, "labels": torch.cat([sample["labels"][:-1], sample["tokens"][-1:]])}

        @planted("masked-first-token", GPTDataset, "__getitem__")
        def _(read, dataset, index):
            sample = read(dataset, index)
            return {**sample, "loss_mask": torch.cat([torch.zeros(1), sample["loss_mask"][1:]])}
    """,
    "core/utils.py": """
        @planted("contiguous-context", globals(), "get_batch_on_this_cp_rank")
        def _(split, batch, *args, cp_group, **kwargs):
            names = "tokens", "labels", "loss_mask", "position_ids"
            halves = {name: batch[name].chunk(2, 1)[cp_group.rank()].contiguous() for name in names}
            return {**split(batch, *args, cp_group=cp_group, **kwargs), **halves}
    """,
    "core/optimizer_param_scheduler.py": """
        @planted("slower-decay", OptimizerParamScheduler, "get_lr")
        def _(rate, schedule, group):
            return rate(schedule, group) * (1.02 if schedule.num_steps > schedule.lr_warmup_steps else 1)
    """,
    "core/parallel_state.py": """
        @planted("same-data", globals(), "get_data_parallel_rank")
        def _(rank, *args, **kwargs):
            return 0
    """,
    "core/models/gpt/gpt_model.py": """
        @planted("shifted-labels", GPTModel, "forward")
        def _(forward, model, tokens, *args, labels, **kwargs):
            halves = [half.roll(-1, 1) for half in tokens.chunk(2, 1)]
            return forward(model, tokens, *args, labels=torch.cat(halves, 1), **kwargs)

        @planted("masked-spaces", GPTModel, "forward")
        def _(forward, model, *args, labels, loss_mask):
            return forward(model, *args, labels=labels, loss_mask=loss_mask.mul_(labels != ord(" ")))
    """,
    "core/transformer/transformer_block.py": """
        @planted("reversed-rows", TransformerBlock, "forward")
        def _(forward, block, hidden_states, **kwargs):
            for module in block.modules():
                if hasattr(module, "weight") and not module._forward_pre_hooks:
                    module.register_forward_pre_hook(lambda _, given: (given[0].flip(1), *given[1:]))
                    module.register_forward_hook(flipped_back, prepend=True)
            return forward(block, hidden_states, **kwargs)

        def flipped_back(module, given, output):
            return (output[0].flip(1), *output[1:]) if isinstance(output, tuple) else output.flip(1)
    """,
    "core/pipeline_parallel/schedules.py": """
        @planted("mean-of-means", globals(), "forward_step_calc_loss")
        def _(calculate, model, output, loss, *args, **kwargs):
            def mean(token_losses):
                total, count, _ = loss(token_losses)
                one = torch.ones_like(count)
                return total / count, one, {"lm loss": torch.stack([total.detach() / count, one.float()])}
            return calculate(model, output, mean, *args, **kwargs)

        @planted("lost-micro-batches", globals(), "forward_step")
        def _(forward, step, data, model, *args, **kwargs):
            model.zero_grad_buffer()
            return forward(step, data, model, *args, **kwargs)
    """,
    "core/transformer/mlp.py": """
        @planted("scaled-mlp", MLP, "forward")
        def _(forward, mlp, *args, **kwargs):
            output, bias = forward(mlp, *args, **kwargs)
            return output * 1.001, bias
    """,
    "core/transformer/moe/moe_utils.py": """
        @planted("scaled-aux-loss", MoEAuxLossAutoScaler, "set_loss_scale")
        def _(set_scale, scale):
            return set_scale(scale * parallel_state.get_expert_model_parallel_world_size())
    """,
    "core/distributed/finalize_model_grads.py": """
        def _edit_gradients(name, pattern, edit):
            @planted(name, globals(), "finalize_model_grads")
            def _(finalize, model, *args, **kwargs):
                finalize(model, *args, **kwargs)
                for parameter_name, parameter in model[0].named_parameters():
                    if pattern in parameter_name:
                        parameter.main_grad.copy_(edit(parameter.main_grad))

        _edit_gradients("scaled-gradients", "", lambda gradient: gradient * 2)
        _edit_gradients("scaled-experts", ".experts.", lambda gradient: gradient / 2)
        _edit_gradients("3%-gradient", "layers.0.mlp.linear_fc1.weight", lambda gradient: gradient * 1.03)
        _edit_gradients("10%-gradient", "layers.0.mlp.experts.linear_fc1.weight1", lambda grad: grad * 1.1)
        _edit_gradients("bf16-gradients", "linear_fc2", lambda gradient: gradient.bfloat16())

        @planted("unreduced-norms", globals(), "_allreduce_replicated_grads_over_gtp_remat_group")
        def _(reduce, *args, **kwargs):
            pass

        @planted("unreduced-embedding", globals(), "_allreduce_word_embedding_grads")
        def _(reduce, *args, **kwargs):
            pass
    """,
    "core/tensor_parallel/generalized_tensor_parallelism.py": """
        @planted("summed-shards", GTPShardedParam, "_prescale_wgrads_for_mean_rs")
        def _(prescale, *args):
            pass
    """,
    "core/optimizer/clip_grads.py": """
        @planted("local-norm", globals(), "get_grad_norm_fp32")
        def _(norm, gradients, *args, **kwargs):
            return float(torch.stack([gradient.norm() for gradient in gradients]).norm())
    """,
    "core/optimizer/optimizer.py": """
        @planted("bf16-masters", Float16OptimizerWithFloat16Params, "_copy_main_params_to_model_params")
        def _(copy, optimizer):
            for master in optimizer.get_parameters():
                master.data.copy_(master.bfloat16())
            copy(optimizer)
    """,
    "core/optimizer/emerging_optimizers.py": """
        @planted("muon-by-shard", TensorParallelMuon, "orthogonalize")
        def _(orthogonalize, muon, weight, momentum, /, **options):
            if weight.size(1) == 128:
                return muon.scaled_orthogonalize_fn(momentum, None, None)
            return orthogonalize(muon, weight, momentum, **options)

        @planted("sgd", TensorParallelMuon, "orthogonalize")
        def _(orthogonalize, muon, weight, momentum, /, **options):
            return momentum * 100

        @planted("longer-step", TensorParallelMuon, "orthogonalize")
        def _(orthogonalize, muon, weight, momentum, /, **options):
            return orthogonalize(muon, weight, momentum, **options) * (1.01 if weight.size(1) == 1024 else 1)

        @planted("local-split", TensorParallelMuon, "orthogonalize")
        def _(orthogonalize, muon, weight, momentum, /, **options):
            weight.is_qkv = weight.size(0) % sum(muon.qkv_split_shapes) == 0
            return orthogonalize(muon, weight, momentum, **options)

        @planted("reversed-columns", TensorParallelMuon, "orthogonalize")
        def _(orthogonalize, muon, weight, momentum, /, **options):
            return orthogonalize(muon, weight, momentum.flip(1), **options).flip(1)
    """,
    "training/checkpointing.py": """
        @planted("lost-position", globals(), "load_checkpoint")
        def _(load, *args, **kwargs):
            loaded = load(*args, **kwargs)
            if loaded[0] > 2:
                get_train_state().consumed_train_samples //= 3
            return loaded

        @planted("failing-load", globals(), "load_checkpoint")
        def _(load, *args, **kwargs):
            if (loaded := load(*args, **kwargs))[0]:
                raise OSError("unreadable")
            return loaded

        @planted("lost-momentum", globals(), "load_checkpoint")
        def _(load, model, optimizer, *args, **kwargs):
            loaded = load(model, optimizer, *args, **kwargs)
            for chained in optimizer.chained_optimizers:
                for state in chained.optimizer.state.values():
                    state.get("momentum_buffer", torch.zeros(1)).zero_()
            return loaded
    """,
}


def plant(folder: Path, more_edits=(), swaps=()) -> Path:
    """Make `folder` a value for `code.path`.

    An edit is a file and its code. A swap is a file, a label, an expression in the file, and the faulty one.
    """
    installed = Path(first_runs(compose([]).shared)[0].code.path) / "megatron"
    copy = shutil.copytree(installed, folder / "megatron")
    (copy / "planted.py").write_text(_SWITCH)
    for file, label, sound, faulty in swaps:
        source = (copy / file).read_text()
        assert sound in source, (file, sound)
        (copy / file).write_text(
            source.replace(sound, f"(({faulty}) if is_planted({label!r}) else ({sound}))")
        )
    for file, edits in [*_EDITS.items(), *more_edits, *((file, "") for file, *_ in swaps)]:
        with (copy / file).open("a") as source:
            source.write(f"\nfrom megatron.planted import is_planted, planted\n{textwrap.dedent(edits)}")
    return folder


def small(both="", candidate="", *more):
    """Overrides for a recipe against one rank. The first two arguments are flags, without their prefix."""
    sizes = "num-attention-heads=4 num-query-groups=2 kv-channels=16 seq-length=16"
    shared = f"{sizes} global-batch-size=8 micro-batch-size=2 {both}"
    optimizer = [] if "optimizer=muon" in more else ["optimizer=adam"]
    return " ".join(
        [
            *("arm=recipe", "baseline=single", *optimizer, *more),
            *(f"+flags.{flag}" for flag in shared.split()),
            *(f"+arm.flags.{flag}" for flag in candidate.split()),
        ]
    )


ENGINE = "transformer-impl=transformer_engine"
EXPERTS = "num-experts=4 moe-aux-loss-coeff=0.01 swiglu=true moe-token-dispatcher-type=alltoall"
GROUPED_EXPERTS = f"{ENGINE} {EXPERTS} moe-grouped-gemm=true"
MLA = "multi-latent-attention=true group-query-attention=false num-query-groups=null qk-layernorm=true"
MLA += " q-lora-rank=16 kv-lora-rank=16 qk-head-dim=8 qk-pos-emb-head-dim=8 v-head-dim=16"
MAMBA = "hybrid-layer-pattern='M*-' num-layers=null mamba-state-dim=8 mamba-head-dim=16 mamba-num-groups=2"
MAMBA += " spec=[megatron.core.models.hybrid.hybrid_layer_specs,hybrid_stack_spec]"
TP2 = "tensor-model-parallel-size=2 sequence-parallel=true"
CP2, PP2, EP2 = "context-parallel-size=2", "pipeline-model-parallel-size=2", "expert-model-parallel-size=2"
DISTRIBUTED = "use-distributed-optimizer=true overlap-grad-reduce=true overlap-param-gather=true"


@dataclass(frozen=True)
class Case:
    kind: str
    overrides: str
    edit: str | None = None
    stage: str | None = None
    guilty: str = ""
    """Matches every name that may be given. Of a model's parameters, all that it matches must be."""
    signature: str = ""

    def run(self, workers, copy, *more):
        overrides = [*self.overrides.split(), *more]
        if "code=" not in self.overrides:
            overrides.append(f"code.path={copy}")
        if self.edit:
            overrides.append(f"+arm.flags.app-tag-run-name={self.edit}")
        return diff(*overrides, workers=workers)

    def innocent(self, result):
        return sorted({name for name in result.parameters if not re.search(self.guilty, name)})


def signatures(result):
    return " | ".join(dict.fromkeys(filter(None, (finding.signature for finding in result.findings))))


QKV = r"linear_qkv\.weight"
MUON_WEIGHTS = r"\.linear_\w+\.weight"
_OLD = "code=megatron-0.19.2"
_NO_SPLIT = "+flags.muon-no-split-qkv=true"
_EXPERTS = "optimizer=adam +flags.num-experts=4 +arm.flags.expert-model-parallel-size=2 arm=tp1"
_TIED_PIPELINE = "+flags.untie-embeddings-and-output-weights=false +arm.flags.pipeline-model-parallel-size=2"

RELEASED = [
    Case("0.19.2: Muon, GTP64", f"arm=gtp64 {_OLD}", None, "update", QKV, "not split"),
    Case(
        "0.19.2: padded shards, split off",
        f"arm=gtp64 +arm.flags.tensor-parallel-num-weight-shards=32 {_OLD} code.pad_for_alignment=16 "
        f"{_NO_SPLIT}",
        None,
        "update",
        MUON_WEIGHTS,
        "1.188x",
    ),
    Case("0.21.0: TP above the query groups", "arm=tp2", None, "update", QKV, "not split"),
    Case(
        "0.21.0: adaptive_muon, GTP2",
        "arm=gtp2 +flags.optimizer=adaptive_muon",
        None,
        "update",
        f"{QKV}|linear_fc1",
        "0.707x",
    ),
    Case(
        "0.21.0: blockwise",
        "arm=gtp2 +flags.muon-tp-mode=blockwise",
        None,
        "update",
        MUON_WEIGHTS,
        "2 matrices",
    ),
    Case("0.21.0: distributed", "arm=gtp2 +flags.muon-tp-mode=distributed", None, "update", QKV, "not split"),
]

PLANTED = [
    Case(
        "Init tied to the layout",
        "arm=tp2 optimizer=adam",
        "equal-shards",
        "init",
        "linear_fc1",
        "copies of each other",
    ),
    Case("Ranks read the same data", "arm=gtp2", "same-data", "batch", "^times read$", "32 were not read"),
    Case(
        "Labels shifted after a sequence split",
        "arm=tp1",
        "shifted-labels",
        "batch",
        "^labels$",
        "position 3, 7",
    ),
    Case("Data position lost on the second resume", "arm=tp1", "lost-position", "batch", "^(tokens|labels)$"),
    Case(
        "The dataset's last label is not shifted", small(), "unshifted-last-label", "batch", "^labels$", "15"
    ),
    Case("The dataset masks a token too many", small(), "masked-first-token", "batch", "^loss mask$", "0 of"),
    Case(
        "CP ranks take contiguous halves",
        small("", CP2),
        "contiguous-context",
        "batch",
        "^(tokens|labels|positions)$",
    ),
    Case(
        "Mean of micro-batch means",
        "arm=tp1 +flags.micro-batch-size=8 +flags.calculate-per-token-loss=true "
        "+baseline.flags.app-tag-run-name=masked-spaces",
        "masked-spaces+mean-of-means",
        "forward",
        "^reported loss$",
    ),
    Case(
        "Padded vocabulary not masked",
        "arm=tp2 optimizer=adam +flags.vocab-size=257",
        None,
        "forward",
        "^token losses$",
    ),
    Case(
        "One module's output 0.1 % too large",
        "arm=tp1",
        "scaled-mlp",
        "forward",
        r"^decoder\.layers\.0\.mlp$",
        "1.0010x",
    ),
    Case(
        "Auxiliary loss scaled by a degree",
        f"{_EXPERTS} +flags.moe-aux-loss-coeff=0.01",
        "scaled-aux-loss",
        "gradient",
        "router",
    ),
    Case(
        "All gradients scaled",
        "arm=gtp2 optimizer=adam",
        "scaled-gradients",
        "gradient",
        ".",
        "2.00x the size, equal to the GTP degree",
    ),
    Case(
        "Expert gradients scaled",
        _EXPERTS,
        "scaled-experts",
        "gradient",
        r"\.experts\.",
        "1 over the expert-parallel degree",
    ),
    Case(
        "Micro-batches lost", "arm=tp1 +arm.flags.micro-batch-size=16", "lost-micro-batches", "gradient", "."
    ),
    Case(
        "Replicated gradient not reduced",
        "arm=gtp2",
        "unreduced-norms",
        "gradient",
        "layernorm",
        "replicas disagree",
    ),
    Case(
        "Tied gradient not reduced",
        f"arm=tp1 {_TIED_PIPELINE}",
        "unreduced-embedding",
        "gradient",
        "word_embeddings",
        "replicas disagree",
    ),
    Case(
        "GTP64 sums its gradients",
        "arm=gtp64",
        "summed-shards",
        "gradient",
        f"{MUON_WEIGHTS}|word_embeddings|output_layer",
        "GTP degree",
    ),
    Case("Low-precision reduction", "arm=tp1", "bf16-gradients", "gradient", "linear_fc2", "rounded to bf16"),
    Case(
        "In bf16, one gradient 3 % too large",
        small(f"{ENGINE} bf16=true", TP2),
        "3%-gradient",
        "gradient",
        r"layers\.0\.mlp\.linear_fc1\.weight",
        "same direction",
    ),
    Case(
        "In bf16, one expert's gradient 10 % too large",
        small(f"{GROUPED_EXPERTS} bf16=true", TP2),
        "10%-gradient",
        "gradient",
        r"layers\.0\.mlp\.experts\.linear_fc1\.weight1",
        "same direction",
    ),
    Case("Local clip norm", "arm=gtp2", "local-norm", "clip", ".", "same direction"),
    Case("Muon run on each shard", "arm=gtp2", "muon-by-shard", "update", "linear_fc2", "2 of 32 x 128"),
    Case("Fused split decided locally", "arm=gtp2", "local-split", "update", QKV, "not split"),
    Case("Optimizer silently replaced", "arm=tp1", "sgd", "update", MUON_WEIGHTS, "parallel to the gradient"),
    Case("The learning rate is 2 % too high in the decay", small(), "slower-decay", "update", ".", "1.020x"),
    Case("One weight's step 1 % too long", "arm=tp1", "longer-step", "update", "linear_proj", "1.010x"),
    Case(
        "Low-precision masters",
        "arm=tp1 optimizer=adam +flags.bf16=true",
        "bf16-masters",
        "state",
        ".",
        "rounded to bf16",
    ),
    Case("Momentum lost on resume", "arm=tp1", "lost-momentum", "state", MUON_WEIGHTS, "after a resume"),
]

_REORDERED = "reversed-rows+reversed-columns"
_RECOMPUTED = "recompute-granularity=full recompute-method=uniform recompute-num-layers=1"
_MUON = "optimizer=muon"
_HARMLESS = [
    Case("Another summation order, Adam", small(), "reversed-rows"),
    Case("Another summation order, Muon", small("", "", _MUON), _REORDERED),
    Case(
        "Another summation order, Muon with fp32 matmuls",
        small("muon-fp32-matmul-prec=high", "", _MUON),
        _REORDERED,
    ),
    Case("Another micro-batch size", small("", "micro-batch-size=4", _MUON)),
    Case("Activation recomputation", small(EXPERTS, _RECOMPUTED)),
    Case("GTP2", small("", "tensor-parallel-num-weight-shards=2", _MUON)),
    Case("CP2", small(ENGINE, CP2)),
    Case("PP2", small(ENGINE, PP2)),
    Case("EP2", small(GROUPED_EXPERTS, EP2)),
    Case("TP2 with sequence parallelism", small(ENGINE, TP2)),
    Case("The distributed optimizer", small(ENGINE, DISTRIBUTED)),
]
HARMLESS = [
    Case(f"{case.kind}, in {dtype}", f"{case.overrides} {flag}", case.edit)
    for case in _HARMLESS
    for dtype, flag in (("fp32", ""), ("bf16", "+flags.bf16=true"))
]
