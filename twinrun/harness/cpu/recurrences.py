"""Reference forms of the kernels of Mamba-2 and of gated delta-net, in fp32, for short sequences.

The functions take the arguments of their namesakes in mamba-ssm, causal-conv1d and flash-linear-attention.
The recurrences are those of Dao and Gu (2024), "Transformers are SSMs", and of Yang, Kautz and Hatamizadeh
(2025), "Gated Delta Networks".
"""

import math
from typing import Any

import torch
from torch.nn import functional

from twinrun.harness.cpu.lacking import lacks, refuse_options


def causal_conv1d_fn(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    seq_idx: torch.Tensor | None = None,
    initial_states: torch.Tensor | None = None,
    activation: str | None = None,
    **others: object,
) -> torch.Tensor:
    """Apply a causal depthwise convolution.

    `x` is (batch, channels, tokens), and `seq_idx` (batch, tokens) tells packed sequences apart.
    """
    refuse_options("causal_conv1d_fn", **others)
    if activation not in (None, "silu", "swish") or not (seq_idx is None or initial_states is None):
        lacks(f"causal_conv1d_fn with the activation {activation}, or with both seq_idx and initial_states")
    width = weight.size(1)
    past = x.new_zeros(*x.shape[:2], width - 1) if initial_states is None else initial_states
    windows = torch.cat([past, x], 2).float().unfold(2, width, 1)
    if seq_idx is not None:
        sequences = functional.pad(seq_idx, (width - 1, 0), value=-1).unfold(1, width, 1)
        windows = windows * (sequences == seq_idx[..., None])[:, None]
    output = torch.einsum("bctw,cw->bct", windows, weight.float())
    if bias is not None:
        output = output + bias.float()[:, None]
    return (functional.silu(output) if activation else output).to(x.dtype)


def mamba_chunk_scan_combined(
    x: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    chunk_size: int,
    D: torch.Tensor | None = None,
    z: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    seq_idx: torch.Tensor | None = None,
    dt_softplus: bool = False,
    **others: object,
) -> torch.Tensor:
    """Compute Mamba-2's state-space scan.

    `x` is (batch, tokens, heads, channels); `B` and `C` are (batch, tokens, groups, state).
    """
    refuse_options("mamba_chunk_scan_combined", **others)
    tokens, heads = x.shape[1:3]
    step = dt.float() if dt_bias is None else dt.float() + dt_bias.float()
    step = functional.softplus(step) if dt_softplus else step
    into, out_of = (tensor.float().repeat_interleave(heads // tensor.size(2), 2) for tensor in (B, C))
    # The state is never formed: token s reaches token t through the decays of the tokens after s, up to t.
    earlier = torch.ones(tokens, tokens, dtype=torch.bool).tril(-1)[None, :, :, None]
    log_decay = ((step * A.float())[:, :, None] * earlier).cumsum(1)
    reaches = torch.ones(1, tokens, tokens, dtype=torch.bool).tril()
    if seq_idx is not None:
        reaches = reaches & (seq_idx[:, :, None] == seq_idx[:, None])
    decay = log_decay.masked_fill(~reaches[..., None], -math.inf).exp()
    mixing = torch.einsum("bthn,bshn->btsh", out_of, into) * decay
    output = torch.einsum("btsh,bshp->bthp", mixing, x.float() * step[..., None])
    if D is not None:
        output = output + x.float() * D.float().view(heads, -1)
    return (output if z is None else output * functional.silu(z.float())).to(x.dtype)


def mamba_split_conv1d_scan_combined(
    zxbcdt: torch.Tensor,
    conv1d_weight: torch.Tensor,
    conv1d_bias: torch.Tensor | None,
    dt_bias: torch.Tensor,
    A: torch.Tensor,
    D: torch.Tensor,
    chunk_size: int,
    seq_idx: torch.Tensor | None = None,
    activation: str = "silu",
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    **others: object,
) -> torch.Tensor:
    """Compute Mamba-2's convolution and scan. Megatron applies the norm and the output projection itself."""
    refuse_options("mamba_split_conv1d_scan_combined", **others)
    heads = A.numel()
    inner = heads * (headdim or D.size(1))
    gate, mixed, dt = zxbcdt.split([inner, zxbcdt.size(2) - inner - heads, heads], 2)
    mixed = causal_conv1d_fn(mixed.mT, conv1d_weight, conv1d_bias, seq_idx, activation=activation).mT
    x, z = (tensor.unflatten(2, (heads, -1)) for tensor in (mixed[..., :inner], gate))
    into, out_of = (tensor.unflatten(2, (ngroups, -1)) for tensor in mixed[..., inner:].chunk(2, 2))
    scanned = mamba_chunk_scan_combined(
        x, dt, A, into, out_of, chunk_size, D, z, dt_bias, seq_idx, dt_softplus=True
    )
    return scanned.flatten(2)


class GatedRMSNorm(torch.nn.Module):
    """Normalizes each group of channels by itself."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.group_size, self.norm_before_gate = eps, group_size or hidden_size, norm_before_gate
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))

    def forward(self, x: torch.Tensor, z: torch.Tensor | None = None) -> torch.Tensor:
        gate = 1.0 if z is None else functional.silu(z.float())
        before, after = (1.0, gate) if self.norm_before_gate else (gate, 1.0)
        groups = (x.float() * before).unflatten(-1, (-1, self.group_size))
        normalized = functional.rms_norm(groups, (self.group_size,), eps=self.eps).flatten(-2)
        return (normalized * self.weight.float() * after).to(x.dtype)


def causal_conv1d(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    cu_seqlens: torch.Tensor | None = None,
    **others: object,
) -> tuple[torch.Tensor, None]:
    """Apply flash-linear-attention's causal convolution. `x` is (batch, tokens, channels)."""
    refuse_options("flash-linear-attention's causal_conv1d", **others)
    sequences = None
    if cu_seqlens is not None:
        sequences = torch.bucketize(torch.arange(x.size(1)), cu_seqlens[1:].long(), right=True)[None]
    return causal_conv1d_fn(x.mT, weight, bias, sequences, activation=activation).mT, None


def l2norm(x: torch.Tensor, eps: float = 1e-6, dim: int = -1) -> torch.Tensor:
    return (x.float() * (x.float().square().sum(dim, keepdim=True) + eps).rsqrt()).to(x.dtype)


def chunk_gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    **others: object,
) -> tuple[torch.Tensor, None]:
    """Compute the gated delta rule, token by token.

    `q`, `k` and `v` are (batch, tokens, heads, channels); `g` is the logarithm of each token's decay.
    """
    refuse_options("chunk_gated_delta_rule", **others)
    if use_qk_l2norm_in_kernel:
        q, k = l2norm(q), l2norm(k)
    queries, keys = (tensor.float().repeat_interleave(v.size(2) // tensor.size(2), 2) for tensor in (q, k))
    queries = queries * (k.size(3) ** -0.5 if scale is None else scale)
    starts = set() if cu_seqlens is None else set(cu_seqlens.tolist())
    state = empty = keys.new_zeros(v.size(0), v.size(2), k.size(3), v.size(3))
    outputs = []
    by_token = (tensor.float().unbind(1) for tensor in (queries, keys, v, g, beta))
    for token, (query, key, value, log_decay, rate) in enumerate(zip(*by_token, strict=True)):
        state = (empty if token in starts else state) * log_decay.exp()[..., None, None]
        correction = rate[..., None] * (value - (key[..., None] * state).sum(2))
        state = state + key[..., None] * correction[..., None, :]
        outputs.append((query[..., None] * state).sum(2))
    return torch.stack(outputs, 1).to(v.dtype), None
