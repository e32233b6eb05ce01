"""Faults that Megatron-LM has fixed, brought back into a copy of megatron-core 0.21.0 for `diff` to find."""

from dataclasses import dataclass

from planted_faults import (
    CP2,
    DISTRIBUTED,
    ENGINE,
    EP2,
    EXPERTS,
    GROUPED_EXPERTS,
    MAMBA,
    MLA,
    PP2,
    TP2,
    Case,
    small,
)


@dataclass(frozen=True)
class Fixed:
    commit: str
    """The fix. It is also the label that switches the fault on."""
    kind: str
    overrides: str
    stage: str
    guilty: str
    """Matches at least one name that a right answer gives."""
    is_in_both_arms: bool = True
    """If not, the fault has nothing to do with the layout, and the baseline runs the fixed code."""
    setting: str = "sound"
    """The label of a harmless edit, in both arms, without which the faulty line would never matter."""

    def faulty(self) -> Case:
        arms = "flags" if self.is_in_both_arms else "arm.flags"
        return self._case(f"+{arms}.app-tag-run-name={self.setting}+{self.commit}")

    def control(self) -> Case:
        return self._case("")

    def _case(self, label: str) -> Case:
        overrides = f"{self.overrides} +flags.app-tag-run-name={self.setting} {label}"
        return Case(f"{self.commit} {self.kind}", overrides, None, self.stage, self.guilty)


_MUON, _PER_TOKEN = "optimizer=muon", "calculate-per-token-loss=true"
_GTP2, _WHOLE_EXPERTS = "tensor-parallel-num-weight-shards=2", "expert-tensor-parallel-size=1"
_DSA = (
    f"{ENGINE} {MLA} bf16=true normalization=RMSNorm experimental-attention-variant=dsa dsa-indexer-n-heads=2"
)
_DSA += " dsa-indexer-head-dim=16 dsa-indexer-topk=8 dsa-indexer-loss-coeff=0.01"
_BIASES = "disable-bias-linear=false no-bias-dropout-fusion=true"
_UNEVEN = f"{PP2} num-virtual-stages-per-pipeline-rank=2 decoder-last-pipeline-num-layers=2"

# Known while `diff` was built.
KNOWN = [
    Fixed(
        "f6e0d425a5",
        "The auxiliary loss's gradient is 1/CP of its size",
        small(GROUPED_EXPERTS, CP2),
        "gradient",
        "router",
    ),
    Fixed(
        "9ef8a2a420",
        "With per-token loss, it is 1/TP of its size",
        small(f"{GROUPED_EXPERTS} {_PER_TOKEN}", TP2),
        "gradient",
        "router",
    ),
    Fixed(
        "e0afe89a75",
        "The MTP stage's embedding goes to Muon",
        small(f"{ENGINE} mtp-num-layers=1", PP2, _MUON),
        "update",
        "embedding",
    ),
    Fixed(
        "ec97c85a60",
        "The indexer's loss is not divided by the micro-batches",
        small(_DSA, "micro-batch-size=4"),
        "gradient",
        "indexer",
    ),
    Fixed(
        "54d4b3ddbb",
        "The all-to-all dispatcher unsorts with sizes in the wrong order",
        small(GROUPED_EXPERTS, f"{TP2} {EP2}"),
        "forward",
        "mlp",
    ),
    Fixed(
        "27e312ca10",
        "On load, one parameter group gets another's learning rate",
        small(f"{ENGINE} decoupled-lr=0.01 decoupled-min-lr=0.0", "use-distributed-optimizer=true"),
        "update",
        "weight",
    ),
    Fixed(
        "a0430bf876",
        "A bucket is gathered twice, and its stale handle spoils the next step",
        small("transformer-impl=local", f"{DISTRIBUTED} ddp-bucket-size=1000"),
        "forward",
        ".",
    ),
    Fixed(
        "e5542e85f2",
        "GTP reduces in bf16 though fp32 was asked for",
        small("bf16=true", _GTP2),
        "gradient",
        "linear",
    ),
    Fixed(
        "a77a883e24",
        "Middle stages get the layer numbers of the stage before",
        small(f"{ENGINE} num-layers=6", _UNEVEN),
        "init",
        "layers",
    ),
]

# Chosen from the commit messages alone, before any of them was read or tried.
BLIND = [
    Fixed(
        "abf04f46e3",
        "Gradient reduction when expert and dense GTP differ",
        small(EXPERTS, f"expert-{_GTP2}"),
        "gradient",
        "experts",
    ),
    Fixed(
        "6183f9dbec",
        "Gradient counting for Muon with expert biases",
        small(
            f"{GROUPED_EXPERTS} {_BIASES} bf16=true",
            f"{TP2} {EP2} {_WHOLE_EXPERTS} use-distributed-optimizer=true",
            _MUON,
        ),
        "clip",
        "gradient norm",
    ),
    Fixed(
        "e3fe5508c9",
        "The sequence-level auxiliary loss depends on the batch size",
        small(f"{EXPERTS} {_PER_TOKEN} moe-router-load-balancing-type=seq_aux_loss", "micro-batch-size=4"),
        "gradient",
        "router",
    ),
    Fixed(
        "7711346974",
        "The configured norm epsilon in Mamba layers",
        small(f"{MAMBA} norm-epsilon=1e-6"),
        "forward",
        r"layers\.0\.norm",
        is_in_both_arms=False,
        setting="own-mamba-norm",
    ),
    Fixed(
        "60f338a9cd",
        "A non-contiguous tensor comes back unreduced",
        small("", "tensor-model-parallel-size=2"),
        "forward",
        "self_attention",
        setting="strided-sums",
    ),
    Fixed(
        "947d6ae11b",
        "Muon's QKV split for gated attention",
        small(f"{ENGINE} attention-output-gate=true", "", _MUON),
        "update",
        "linear_qkv",
        is_in_both_arms=False,
    ),
    Fixed(
        "3548385ac3",
        "Overlapped reduction with two distributed-optimizer instances",
        small(ENGINE, f"{DISTRIBUTED} num-distributed-optimizer-instances=2"),
        "gradient",
        ".",
    ),
    Fixed("e4b7259801", "Mamba under TP", small(MAMBA, TP2), "clip", "gradient norm"),
    Fixed(
        "3b1b9b2671",
        "Sink attention under TP",
        small(f"{ENGINE} softmax-type=learnable", TP2),
        "state",
        "softmax_offset",
    ),
    Fixed(
        "9a45638758",
        "Loading the optimizer's state under PP",
        small(f"{GROUPED_EXPERTS} moe-layer-freq='[0,1]'", f"{PP2} {EP2} use-distributed-optimizer=true"),
        "update",
        "experts",
    ),
    # With QK layer scaling alone the wrong number changes only rounding, so this has windows by layer.
    Fixed(
        "0504e973d8",
        "QK layer scaling under PP",
        small("window-size='4,0' window-attn-skip-freq=2", PP2),
        "forward",
        r"layers\.1\.self_attention",
    ),
    Fixed(
        "8dd03a39cc",
        "The expert bias is not kept in fp32",
        small(f"{EXPERTS} bf16=true moe-router-enable-expert-bias=true moe-router-score-function=sigmoid"),
        "init|state",
        "expert_bias",
        is_in_both_arms=False,
    ),
    Fixed(
        "4f8974a400",
        "The gradient scale when TP and expert TP differ",
        small(f"{GROUPED_EXPERTS} ddp-average-in-collective=true", f"{TP2} {_WHOLE_EXPERTS}"),
        "gradient",
        "experts",
    ),
    Fixed("3bdcbbbe5d", "DDP's scaling factor under CP", small(ENGINE, CP2), "gradient", "weight"),
    Fixed("abf10f8590", "Clipping with two optimizers", small(GROUPED_EXPERTS, EP2), "clip", "."),
]

_SCHEDULES, _ROUTER = "core/pipeline_parallel/schedules.py", "core/transformer/moe/router.py"
_BUFFER, _LAYER = "core/distributed/param_and_grad_buffer.py", "core/transformer/transformer_layer.py"
_LINEAR = "core/tensor_parallel/layers.py"
_SIZES = "self.num_global_tokens_per_local_expert"

SWAPS = [
    (_SCHEDULES, "f6e0d425a5", "loss_scale * cp_size_for_scaling", "loss_scale"),
    (
        _ROUTER,
        "9ef8a2a420",
        "aux_loss * aux_loss_scale_num_tokens",
        "aux_loss * aux_loss_scale_num_tokens / self.tp_cp_group.size()",
    ),
    (
        "core/models/common/language_module/language_module.py",
        "e0afe89a75",
        "(self.pre_process or getattr(self, 'mtp_process', False))",
        "self.pre_process",
    ),
    (_SCHEDULES, "ec97c85a60", "DSAIndexerLossAutoScaler.set_loss_scale", "None"),
    (
        "core/transformer/moe/token_dispatcher.py",
        "54d4b3ddbb",
        f"{_SIZES}.T",
        f"{_SIZES}.view(self.tp_size, self.ep_size, -1).permute(2, 1, 0)",
    ),
    (_BUFFER, "a0430bf876", "self.next_param_gather_bucket_group.param_gather_dispatched", "False"),
    (_LINEAR, "e5542e85f2", "sharded_weight.main_grad.dtype != total_input.dtype", "False"),
    (
        _LAYER,
        "a77a883e24",
        "pp_rank if config.num_layers_in_first_pipeline_stage is None else pp_rank - 1",
        "pp_rank - 1",
    ),
    (
        _LINEAR,
        "abf04f46e3",
        "self.config.expert_gtp_weight_remat_size != self.config.gtp_weight_remat_size",
        "False",
    ),
    # In 0.21.0 the biases have left the optimizer that had this fault, so it goes into the filter itself.
    (_LINEAR, "6183f9dbec", "expert_tp_group is not None", "False"),
    ("core/optimizer/distrib_optimizer.py", "9a45638758", "next(iter(steps), None)", "None"),
    ("core/optimizer/distrib_optimizer.py", "9a45638758", "len(steps) <= 1", "True"),
    (_ROUTER, "e3fe5508c9", "seq_length * bsz", "seq_length"),
    ("core/ssm/mamba_layer.py", "7711346974", "self.config.layernorm_epsilon", "1e-5"),
    (
        "core/transformer/qkv_layout.py",
        "947d6ae11b",
        "getattr(config, 'attention_output_gate', False)",
        "False",
    ),
    (_BUFFER, "3548385ac3", "torch.cuda.current_stream()", "torch.cuda.default_stream()"),
    ("core/extensions/transformer_engine.py", "3b1b9b2671", "{'softmax_offset': 0}", "{}"),
]

EDITS = [
    (
        "core/optimizer/optimizer.py",
        """
        @planted("27e312ca10", globals(), "get_param_group_identifier_value")
        def _(value, group, key):
            return None if key in ("max_lr", "min_lr") else value(group, key)

        @planted("9a45638758", ChainedOptimizer, "_synchronize_steps")
        def _(synchronize, optimizer):
            pass

        @planted("abf10f8590", ChainedOptimizer, "step")
        def _(step, optimizer):
            return [each.step() for each in optimizer.chained_optimizers][0]
    """,
    ),
    (
        "core/ssm/mamba_layer.py",
        """
        @planted("own-mamba-norm", MambaLayer, "__init__")
        def _(build, layer, config, submodules, *args, **kwargs):
            from megatron.core.extensions.transformer_engine import TENorm
            submodules.norm = TENorm
            build(layer, config, submodules, *args, **kwargs)
    """,
    ),
    (
        "core/ssm/mamba_mixer.py",
        """
        @planted("e4b7259801", MambaMixer, "__init__")
        def _(build, mixer, *args, **kwargs):
            build(mixer, *args, **kwargs)
            mixer.norm.weight.tensor_model_parallel = False
    """,
    ),
    (
        "core/tensor_parallel/mappings.py",
        """
        @planted("60f338a9cd", globals(), "_reduce")
        def _(reduce, tensor, group):
            reduce(tensor, group)
            return tensor
    """,
    ),
    (
        _LINEAR,
        """
        @planted("strided-sums", globals(), "reduce_from_tensor_model_parallel_region")
        def _(reduce, tensor, **options):
            if tensor.is_floating_point() and tensor.grad_fn and "Linear" in tensor.grad_fn.name():
                return reduce(tensor.transpose(0, 1), **options).transpose(0, 1).contiguous()
            return reduce(tensor, **options)
    """,
    ),
    (
        _LAYER,
        """
        @planted("0504e973d8", globals(), "build_module")
        def _(build, spec, *args, **kwargs):
            if "layer_number" in kwargs:
                kwargs["layer_number"] -= get_transformer_layer_offset(kwargs["config"])
            return build(spec, *args, **kwargs)
    """,
    ),
    (
        _ROUTER,
        """
        @planted("8dd03a39cc", TopKRouter, "_maintain_float32_expert_bias")
        def _(maintain, router):
            pass
    """,
    ),
    (
        "core/distributed/distributed_data_parallel.py",
        """
        def _scale_buckets(label, buffers, factor):
            @planted(label, DistributedDataParallel, "__init__")
            def _(build, model, *args, **kwargs):
                build(model, *args, **kwargs)
                for buffer in getattr(model, buffers):
                    for bucket in buffer.buckets:
                        bucket.gradient_scaling_factor = factor(model)

        _scale_buckets("4f8974a400", "expert_parallel_buffers", lambda model: 1 / model.ep_group.size())
        _scale_buckets("3bdcbbbe5d", "buffers", lambda model: 1 / model.dp_group.size())
    """,
    ),
]
