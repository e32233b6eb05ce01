"""`python layer_errors.py`: print, as JSON, how far twinrun's stand-ins are from Transformer Engine.

Each pair of layers gets the same weights and inputs. An error is relative to the whole tensor's norm.
"""

import functools
import json

import torch

from twinrun.harness.cpu import attention, fused_adam, linear, norms

HIDDEN, TOKENS = (32, 2, 64), (48, 64)
HEADS = [(32, 2, 4, 16), (32, 2, 2, 16), (32, 2, 2, 16)]
TAGS = ("tensor_model_parallel", "partition_dim", "partition_stride", "sequence_parallel")
CASES = {
    "linear": (linear.Linear, (64, 96), {}, [HIDDEN]),
    "column": (linear.Linear, (64, 96), {"parallel_mode": "column"}, [HIDDEN]),
    "row": (linear.Linear, (64, 96), {"parallel_mode": "row", "bias": False}, [HIDDEN]),
    "norm and linear": (linear.LayerNormLinear, (64, 96), {"zero_centered_gamma": True}, [HIDDEN]),
    "rms norm and linear": (linear.LayerNormLinear, (64, 96), {"normalization": "RMSNorm"}, [HIDDEN]),
    "experts": (linear.GroupedLinear, (2, 64, 96), {}, [TOKENS, [16, 32]]),
    "layer norm": (norms.LayerNorm, (64,), {"eps": 0.1}, [HIDDEN]),
    "rms norm": (norms.RMSNorm, (64,), {"eps": 0.1, "zero_centered_gamma": True}, [HIDDEN]),
    "attention": (attention.DotProductAttention, (4, 16), {"num_gqa_groups": 2}, HEADS),
    "window": (attention.DotProductAttention, (4, 16), {"num_gqa_groups": 2, "window_size": (5, 0)}, HEADS),
}


def drawn(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def observed(kind, sizes, options, shapes, device):
    layer = kind(*sizes, **options, **({} if shapes is HEADS else {"device": device}))
    parameters = dict(layer.named_parameters())
    for seed, parameter in enumerate(parameters.values()):
        parameter.data.copy_(drawn(parameter.shape, seed) / 8)
    inputs = [
        drawn(shape, 100 + seed).to(device).requires_grad_() if isinstance(shape, tuple) else shape
        for seed, shape in enumerate(shapes)
    ]
    output = layer(*inputs)
    output.backward(drawn(output.shape, 200).to(device))
    tensors = [
        output,
        *(tensor.grad for tensor in (*inputs, *parameters.values()) if torch.is_tensor(tensor)),
    ]
    tags = [[name, *(getattr(weight, tag, None) or 0 for tag in TAGS)] for name, weight in parameters.items()]
    return tensors, tags


def updates(kind, device):
    start = drawn((8, 8), 0).to(device)
    weight = torch.nn.Parameter(start.clone())
    optimizer = kind([weight], lr=0.1, eps=0.1, weight_decay=0.3)
    for step in (1, 2, 3):
        weight.grad = drawn((8, 8), step).to(device)
        optimizer.step()
    return [weight - start], []


def distance(ours, theirs):
    pairs = zip(ours[0], (tensor.cpu() for tensor in theirs[0]), strict=True)
    return {"error": max(((a - b).norm() / b.norm()).item() for a, b in pairs), "tags": [ours[1], theirs[1]]}


def main():
    import transformer_engine.pytorch as engine
    from transformer_engine.pytorch.optimizers import FusedAdam

    errors = {
        name: distance(observed(kind, *case, "cpu"), observed(getattr(engine, kind.__name__), *case, "cuda"))
        for name, (kind, *case) in CASES.items()
    }
    errors["adam"] = distance(updates(fused_adam.FusedAdam, "cpu"), updates(FusedAdam, "cuda"))
    wrong = functools.partial(fused_adam.FusedAdam, adam_w_mode=False)
    errors["planted"] = distance(updates(wrong, "cpu"), updates(FusedAdam, "cuda"))
    print(json.dumps(errors))


if __name__ == "__main__":
    main()
