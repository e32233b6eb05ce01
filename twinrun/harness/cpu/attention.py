"""Transformer Engine's DotProductAttention, as one masked softmax in fp32.

Under context parallelism a rank keeps its own queries and gathers all keys and values, whatever exchange was
asked for. Each token is masked by its true place in its sequence.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from twinrun.harness.cpu import collectives
from twinrun.harness.cpu.lacking import lacks, refuse_options
from twinrun.harness.cpu.module import Module, forked

_NAME = "Transformer Engine's attention"
_MASKS = (
    *("no_mask", "causal", "causal_bottom_right", "arbitrary"),
    *("padding", "padding_causal", "padding_causal_bottom_right"),
)


def thd_get_partitioned_indices(
    cu_seqlens: torch.Tensor, total_tokens: int, world_size: int, rank: int
) -> torch.Tensor:
    """Return the packed tokens that a context-parallel rank holds: chunks r and 2n-1-r of each sequence."""
    if world_size == 1:
        return torch.arange(total_tokens)
    lengths = cu_seqlens.diff().tolist()
    if any(length % (2 * world_size) for length in lengths):
        raise ValueError(f"Sequences of {lengths} tokens cannot each be cut into {2 * world_size} chunks.")
    chunks = [sequence.view(2 * world_size, -1) for sequence in torch.arange(total_tokens).split(lengths)]
    return torch.cat([halves[[rank, -1 - rank]].flatten() for halves in chunks])


@dataclass(frozen=True)
class _Tokens:
    """Each field has the shape (sequences side by side, tokens)."""

    sequence: torch.Tensor
    """Which of the packed sequences a token belongs to."""
    place: torch.Tensor
    length: torch.Tensor
    """Of its sequence, without padding."""


class DotProductAttention(Module):
    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Any = None,
        cp_global_ranks: list[int] | None = None,
        cp_stream: object = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
        **others: object,
    ) -> None:
        refuse_options(_NAME, **others)
        super().__init__()
        self.qkv_format, self.attn_mask_type, self.window_size = qkv_format, attn_mask_type, window_size
        self.attention_type, self.layer_number = attention_type, layer_number
        self.softmax_type, self.return_max_logit = softmax_type, return_max_logit
        key_channels = kv_channels if isinstance(kv_channels, int) else kv_channels[0]
        self._scale = key_channels**-0.5 if softmax_scale is None else softmax_scale
        self._dropout = attention_dropout
        self._get_tracker = None if sequence_parallel else get_rng_state_tracker
        self.cp_group, self.cp_global_ranks, self.cp_comm_type = cp_group, cp_global_ranks, cp_comm_type
        # One more logit in each head's softmax, with no value of its own.
        offset = torch.zeros(num_attention_heads // (tp_size if tp_group is None else tp_group.size()))
        offsets = {"vanilla": None, "off-by-one": offset, "learnable": torch.nn.Parameter(offset)}
        self.softmax_offset = offsets[softmax_type]

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: list[int] | None,
        cp_stream: object,
        cp_comm_type: str = "p2p",
        **others: object,
    ) -> None:
        refuse_options(_NAME, **others)
        self.cp_group, self.cp_global_ranks, self.cp_comm_type = cp_group, cp_global_ranks, cp_comm_type

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: Any = None,
        qkv_format: str | None = None,
        cu_seqlens_q: torch.Tensor | None = None,
        cu_seqlens_kv: torch.Tensor | None = None,
        cu_seqlens_q_padded: torch.Tensor | None = None,
        cu_seqlens_kv_padded: torch.Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: torch.Tensor | None = None,
        # These only help a kernel to plan its work.
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        pad_between_seqs: bool | None = None,
        num_splits: int | None = None,
        **others: object,
    ) -> Any:
        refuse_options(_NAME, **others)
        kind, layout = attn_mask_type or self.attn_mask_type, qkv_format or self.qkv_format
        if kind not in _MASKS or core_attention_bias_type not in ("no_bias", "post_scale_bias"):
            lacks(f"{_NAME} with the mask {kind} and the bias {core_attention_bias_type}")
        if self._context_groups and (kind == "arbitrary" or core_attention_bias is not None):
            lacks(f"{_NAME} with an arbitrary mask or a bias, under context parallelism")
        query, key, value = (_tokens_first(tensor, layout) for tensor in (query, key, value))

        padding = attention_mask if "padding" in kind and layout != "thd" else None
        query_padding, key_padding = padding if isinstance(padding, tuple) else (padding, padding)
        queries = self._tokens(query, layout, cu_seqlens_q, cu_seqlens_q_padded, query_padding)
        keys = self._tokens(key, layout, cu_seqlens_kv, cu_seqlens_kv_padded, key_padding)
        for group in self._context_groups:
            key, value = collectives.gathered(key, group), collectives.gathered(value, group)
            keys = _Tokens(*(collectives.gathered(column.T, group).T for column in vars(keys).values()))
        visible = _visible(queries, keys, kind, window_size or self.window_size)
        if kind == "arbitrary":
            visible = visible & ~attention_mask

        heads_per_group = query.size(2) // key.size(2)
        key, value = (tensor.float().repeat_interleave(heads_per_group, 2) for tensor in (key, value))
        scores = torch.einsum("qbhd,kbhd->bhqk", query.float(), key) * self._scale
        if core_attention_bias is not None:
            scores = scores + core_attention_bias
        scores = scores.masked_fill(~visible, -math.inf)
        output = torch.einsum("bhqk,kbhd->qbhd", self._probabilities(scores), value).flatten(2)
        output = {"sbhd": output, "bshd": output.transpose(0, 1), "thd": output[:, 0]}[layout]
        output = output.to(query.dtype).contiguous()
        return (output, self._largest(scores)) if self.return_max_logit else output

    @property
    def _context_groups(self) -> Sequence[dist.ProcessGroup]:
        groups = self.cp_group if isinstance(self.cp_group, list) else [self.cp_group]
        return [group for group in groups if group is not None and group.size() > 1]

    def _tokens(
        self,
        tensor: torch.Tensor,
        layout: str,
        ends: torch.Tensor | None,
        padded_ends: torch.Tensor | None,
        padding: torch.Tensor | None,
    ) -> _Tokens:
        ranks = self.cp_global_ranks if self.cp_global_ranks and self._context_groups else None
        rank, size = (ranks.index(dist.get_rank()), len(ranks)) if ranks else (0, 1)
        total = tensor.size(0) * size
        if layout == "thd":
            assert ends is not None
            bounds = (ends if padded_ends is None else padded_ends).long()
            index = thd_get_partitioned_indices(bounds, total, size, rank)
            sequence = torch.bucketize(index, bounds[1:-1], right=True)
            fields = sequence, index - bounds[sequence], ends.diff().long()[sequence]
            return _Tokens(*(column[None] for column in fields))
        place = thd_get_partitioned_indices(torch.tensor([0, total]), total, size, rank)
        place = place.expand(tensor.size(1), -1)
        if ends is not None:
            lengths = ends.diff().long()
        elif padding is None:
            lengths = torch.tensor([total])
        elif size > 1 or padding.shape[1:3] != (1, 1):
            lacks(f"{_NAME} with a padding mask of shape {tuple(padding.shape)} on {size} context ranks")
        else:
            lengths = (~padding).flatten(1).sum(1)
        return _Tokens(torch.zeros_like(place), place, lengths[:, None].expand_as(place))

    def _probabilities(self, scores: torch.Tensor) -> torch.Tensor:
        keys = scores.size(-1)
        # A query of padding sees no key. This column takes its whole weight, so that its output is 0.
        sink = torch.full_like(scores[..., :1], torch.finfo(scores.dtype).min)
        if self.softmax_offset is not None:
            sink = self.softmax_offset.float().view(1, -1, 1, 1).expand_as(sink)
        probabilities = torch.cat([scores, sink], -1).softmax(-1)[..., :keys]
        if not (self._dropout and self.training):
            return probabilities
        with forked(self._get_tracker):
            return torch.nn.functional.dropout(probabilities, self._dropout)

    def _largest(self, scores: torch.Tensor) -> torch.Tensor:
        by_head = scores.detach().amax((0, 2, 3))
        for group in self._context_groups:
            dist.all_reduce(by_head, dist.ReduceOp.MAX, group)
        return by_head


def _tokens_first(tensor: torch.Tensor, layout: str) -> torch.Tensor:
    """Lay a tensor out as (tokens, sequences side by side, heads, channels)."""
    if layout not in ("sbhd", "bshd", "thd"):
        lacks(f"{_NAME} on tensors laid out as {layout}")
    return tensor[:, None] if layout == "thd" else tensor.transpose(0, int(layout == "bshd"))


def _visible(queries: _Tokens, keys: _Tokens, kind: str, window: tuple[int, int] | None) -> torch.Tensor:
    """Mask the keys that each query sees, in the shape (sequences side by side, 1, queries, keys)."""
    query = _Tokens(*(column[:, :, None] for column in vars(queries).values()))
    key = _Tokens(*(column[:, None, :] for column in vars(keys).values()))
    visible = (query.sequence == key.sequence) & (query.place < query.length) & (key.place < key.length)
    ahead = key.place - query.place
    # Only the plain causal masks count from the sequences' starts.
    if kind not in ("causal", "padding_causal"):
        ahead = ahead - (key.length - query.length)
    before, after = window or (-1, -1)
    if "causal" in kind:
        after = 0
    elif (before, after) == (-1, 0):
        after = -1
    if before >= 0:
        visible &= ahead >= -before
    if after >= 0:
        visible &= ahead <= after
    return visible[:, None]
