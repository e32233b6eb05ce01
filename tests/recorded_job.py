"""A small PyTorch job that knows nothing of twinrun. Its words choose a layout and changes."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

VOCABULARY, WIDTH, BATCH, LENGTH, STEPS = 67, 32, 8, 12, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.out(
            functional.scaled_dot_product_attention(*self.qkv(self.norm(x)).chunk(3, -1), is_causal=True)
        )
        return x + self.down(functional.gelu(self.up(x)))


class Model(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(VOCABULARY, WIDTH), nn.Dropout(dropout)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens, *, labels):
        logits = self.head(self.blocks(self.dropout(self.embedding(tokens))))
        return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def laid_out(model, words):
    """Returns the model, and this rank's share of the batch."""
    if "compiled" in words:
        torch._dynamo.config.error_on_recompile = True
        return torch.compile(model, backend="aot_eager"), slice(None)
    if "RANK" not in os.environ:
        return model, slice(None)
    from torch.distributed import fsdp
    from torch.distributed.tensor import parallel

    dist.init_process_group(
        "gloo", init_method=os.environ.get("RENDEZVOUS"), rank=int(os.environ["RANK"]), world_size=2
    )
    mesh, share = (
        dist.init_device_mesh("cpu", (2,)),
        slice(0 if "same-data" in words else dist.get_rank(), None, 2),
    )
    if "ddp" in words:
        if "unreduced" in words:
            nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
                model, ["head.weight"]
            )
        return nn.parallel.DistributedDataParallel(model), share
    if "fsdp1" in words:
        return fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu")), share
    if "fsdp2" in words:
        for module in [*model.blocks, model]:
            fsdp.fully_shard(module, mesh=mesh)
        return model, share
    for block in model.blocks:
        parallel.parallelize_module(
            block, mesh, {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        )
    return model, slice(None)


def optimizers_for(model, words):
    parameters, rate = list(model.parameters()), 1.2e-2 if "faster" in words else 1e-2
    if "muon" in words:
        matrices = [each for name, each in model.named_parameters() if "blocks" in name and each.ndim == 2]
        rest = [each for each in parameters if not any(each is other for other in matrices)]
        return [torch.optim.Muon(matrices, lr=rate), torch.optim.AdamW(rest, lr=1e-2)]
    if "sgd" in words:
        return [torch.optim.SGD(parameters, lr=rate)]
    betas = (0.5, 0.999) if "less-momentum" in words else (0.9, 0.999)
    return [torch.optim.AdamW(parameters, lr=rate, betas=betas, foreach=False)]


def train(*words):
    torch.set_num_threads(1)
    seed = next((int(word) for word in words if word.isdecimal()), 0)
    torch.manual_seed(seed + ("other-init" in words))
    plain = Model(0.1 * ("dropout" in words))
    model, share = laid_out(plain, words)
    optimizers, data = optimizers_for(model, words), torch.Generator().manual_seed(seed)

    def backward(batch):
        parts = batch.flip(0).chunk(2) if "accumulated" in words else [batch]
        for part in parts:
            with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in words):
                loss = model(part[:, :-1], labels=part[:, :-1] if "unshifted" in words else part[:, 1:])
            (loss / len(parts) * (2 if "doubled" in words else 1)).backward()
        if "halved-keys" in words:
            plain.blocks[1].qkv.weight.grad[WIDTH : 2 * WIDTH] /= 2
        if "nan" in words:
            plain.head.weight.grad[0, 0] = torch.nan
        if not {"tp", "unclipped"} & set(words):
            nn.utils.clip_grad_norm_(model.parameters(), 0.1 if "tighter-clip" in words else 0.2)
        print(loss.item().hex())

    for _ in range(STEPS):
        batch = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=data)[share]
        model.zero_grad()
        if "closure" in words:
            optimizers[0].step(lambda batch=batch: backward(batch))
            continue
        backward(batch)
        for optimizer in optimizers:
            optimizer.step()
        if "new-optimizers" in words:
            optimizers = optimizers_for(model, words)
        if "decayed" in words:
            plain.head.weight.data *= 0.99
        if "evaluated" in words:
            with torch.no_grad():
                model(batch.flip(1), labels=batch)


if __name__ == "__main__":
    train(*sys.argv[1:])
