"""A Llama that shares no name with Hugging Face's, and fuses its projections. Words plant faults in it."""

import torch
from torch import nn
from torch.nn import functional


class Norm(nn.Module):
    def __init__(self, width, epsilon):
        super().__init__()
        self.gain, self.epsilon = nn.Parameter(torch.ones(width)), epsilon

    def forward(self, x):
        return self.gain * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.epsilon)


class Rotary(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        length, half = x.shape[-2], x.shape[-1] // 2
        angles = torch.arange(length)[:, None] * self.base ** (-torch.arange(half) / half)
        first, second = x.chunk(2, -1)
        turned = [first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()]
        return torch.cat(turned, -1).to(x.dtype)


class Mixer(nn.Module):
    def __init__(self, config, words):
        super().__init__()
        self.head_width = config.hidden_size // config.num_attention_heads
        self.widths = [config.hidden_size, *2 * [config.num_key_value_heads * self.head_width]]
        self.fused = nn.Linear(config.hidden_size, sum(self.widths), bias=False)
        self.rotary = Rotary(500 if "rotary" in words else 10000)
        self.merge = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        self.peek = int("mask" in words)

    def forward(self, x):
        q, k, v = (
            part.unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for part in self.fused(x).split(self.widths, -1)
        )
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril(self.peek)
        mixed = functional.scaled_dot_product_attention(
            self.rotary(q), self.rotary(k), v, mask, enable_gqa=True
        )
        return self.merge(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, config, words):
        super().__init__()
        width, epsilon = config.hidden_size, config.rms_norm_eps
        self.before_mixer, self.mixer = Norm(width, epsilon), Mixer(config, words)
        self.before_widening = Norm(width, 1e-5 if "norm" in words else epsilon)
        self.widen = nn.Linear(width, 2 * config.intermediate_size, bias=False)
        self.narrow = nn.Linear(config.intermediate_size, width, bias=False)

    def forward(self, x):
        x = x + self.mixer(self.before_mixer(x))
        gate, value = self.widen(self.before_widening(x)).chunk(2, -1)
        return x + self.narrow(functional.silu(gate) * value)


class OwnLlama(nn.Module):
    """Starts from the weights of one of Hugging Face's. Its faults are all in the last layer."""

    def __init__(self, original, words):
        super().__init__()
        config, layers = original.config, original.model.layers
        self.last = Norm(config.hidden_size, config.rms_norm_eps)
        self.table = nn.Embedding.from_pretrained(original.model.embed_tokens.weight, freeze=False)
        self.stack = nn.Sequential(*(Layer(config, words if layer is layers[-1] else ()) for layer in layers))
        self.readout = original.lm_head
        for block, theirs in zip(self.stack, layers, strict=True):
            attention, mlp = theirs.self_attn, theirs.mlp
            block.mixer.fused.weight.data = torch.cat(
                [attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]
            )
            block.widen.weight.data = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
            block.mixer.merge.weight, block.narrow.weight = attention.o_proj.weight, mlp.down_proj.weight

    def forward(self, input_ids, labels, attention_mask=None):
        logits = self.readout(self.last(self.stack(self.table(input_ids))))
        return {
            "loss": functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        }
