"""A small PyTorch job that knows nothing of twinrun. Its words choose a layout and changes."""

import contextlib
import copy
import os
import sys
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

VOCABULARY, WIDTH, BATCH, LENGTH, STEPS = 67, 32, 8, 12, 4
IGNORED = -100
# There is no GPU to replay a graph on.
torch.cuda.CUDAGraph.replay = lambda _: None


class Gelu(nn.Module):
    def __init__(self, has_wrong_backward):
        super().__init__()
        self.has_wrong_backward = has_wrong_backward

    def forward(self, x):
        wrong = functional.relu(x)
        return (
            functional.gelu(x).detach() + (wrong - wrong.detach())
            if self.has_wrong_backward
            else functional.gelu(x)
        )


class Block(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, eps=0.1 if "epsilon" in words else 1e-5)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.gelu = Gelu("wrong-backward" in words)
        for weight in self.out.parameters() if "zeroed" in words else ():
            nn.init.zeros_(weight)

    def forward(self, x, mask):
        parts = self.qkv(self.norm(x)).chunk(3, -1)
        x = x + self.out(functional.scaled_dot_product_attention(*parts, mask, is_causal=mask is None))
        return x + self.down(self.gelu(self.up(x)))


class Model(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.words = words
        self.embedding, self.dropout = nn.Embedding(VOCABULARY, WIDTH), nn.Dropout(0.1 * ("dropout" in words))
        self.blocks = nn.ModuleList([Block(()), Block(words)])
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        if "buffer" in words:
            self.register_buffer("average", torch.ones(WIDTH))
        if "offset" in words:
            offset = torch.linspace(-1, 1, WIDTH)
            self.offset = offset if "unregistered" in words else nn.Parameter(offset)

    def forward(self, tokens, *, labels, mask=None):
        """Returns the sum of the tokens' losses."""
        if "inner-bf16" not in self.words:
            return self.loss(tokens, labels, mask)
        with torch.autocast("cpu", torch.bfloat16):
            return self.loss(tokens, labels, mask)

    def loss(self, tokens, labels, mask):
        x, words = self.dropout(self.embedding(tokens)), self.words
        x = x + self.offset if "offset" in words else x
        for block in self.blocks:
            is_recomputed = {"checkpointed", "reentrant"} & set(words)
            x = (
                checkpoint(block, x, mask, use_reentrant="reentrant" in words)
                if is_recomputed
                else block(x, mask)
            )
        head = self.head.weight.detach() if "detached" in words else self.head.weight
        logits = functional.linear(x, head) if {"fused-loss", "detached"} & set(words) else self.head(x)
        smoothing = 0.5 * ("smoothed" in words)
        flat = logits.flatten(0, 1).float()
        if "log-softmax" in words:
            return nn.NLLLoss(reduction="sum")(nn.LogSoftmax(1)(flat), labels.flatten())
        return functional.cross_entropy(flat, labels.flatten(), reduction="sum", label_smoothing=smoothing)


def laid_out(model, words):
    """Returns the model, and this rank's share of the batch."""
    if "compiled" in words:
        torch._dynamo.config.error_on_recompile = "ragged" not in words
        return torch.compile(model, backend="aot_eager", dynamic="ragged" in words), slice(None)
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
        wrapped = nn.parallel.DistributedDataParallel(model)
        return wrapped.module if "bypassed" in words else wrapped, share
    if "fsdp1" in words:
        options = {
            "auto_wrap_policy": fsdp.wrap.ModuleWrapPolicy([Block]),
            "use_orig_params": "original" in words,
        }
        return fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options), share
    if "fsdp2" in words:
        for module in [*model.blocks, model]:
            fsdp.fully_shard(module, mesh=mesh)
        return model, share
    for block in model.blocks:
        parallel.parallelize_module(
            block, mesh, {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        )
    return model, slice(None)


class Masters:
    """Copies of the weights in fp32: one for each, one for all, or that one in an order of its own."""

    def __init__(self, weights, words):
        self.weights, self.is_flat = weights[:: -1 if "shuffled" in words else 1], "flat" in words
        # As under ZeRO, each rank steps on half of them.
        self.halves = [weights[: len(weights) // 2], weights[len(weights) // 2 :]] * ("halved" in words)
        if self.halves:
            self.weights = self.halves[dist.get_rank()]
        self.tensors = self.joined([weight.detach().float().clone() for weight in self.weights])

    def joined(self, tensors):
        return [torch.cat([tensor.flatten() for tensor in tensors])] if self.is_flat else tensors

    def take_gradients(self):
        for master, gradient in zip(
            self.tensors, self.joined([weight.grad.float() for weight in self.weights]), strict=True
        ):
            master.grad = gradient.clone()

    def give_back(self):
        parts = (
            self.tensors[0].split([held.numel() for held in self.weights]) if self.is_flat else self.tensors
        )
        for weight, part in zip(self.weights, parts, strict=True):
            weight.data.copy_(part.view_as(weight))
        for rank, half in enumerate(self.halves):
            for weight in half:
                dist.broadcast(weight.data, rank)


class Momentum(torch.optim.Optimizer):
    def __init__(self, weights, rate, keep):
        super().__init__(weights, {"lr": rate})
        self.keep = keep

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
            weight.sub_(velocity.add_(weight.grad), alpha=self.param_groups[0]["lr"])
            velocity.mul_(self.keep)


class AdaptiveMuon(torch.optim.Muon):
    """Also keeps the mean square of its orthogonalized updates, as Megatron's adaptive Muon does."""

    def __init__(self, matrices, rate, keep):
        super().__init__(matrices, lr=rate)
        self.keep = keep

    @torch.no_grad()
    def step(self):
        before = {weight: weight.clone() for weight in self.param_groups[0]["params"]}
        super().step()
        for weight, earlier in before.items():
            squares = self.state[weight].setdefault("squares", torch.zeros_like(weight))
            squares.lerp_((weight - earlier) ** 2, 1 - self.keep)


class Rotated(torch.optim.Optimizer):
    """Descends, and keeps the eigenbasis of each matrix's gradient, as SOAP does."""

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.sub_(weight.grad, alpha=self.param_groups[0]["lr"])
            if weight.ndim == 2 and weight.shape[0] > weight.shape[1]:
                basis = torch.linalg.eigh(weight.grad @ weight.grad.T).eigenvectors
                self.state[weight]["basis"] = basis[:, : weight.shape[1]].contiguous()


def optimizers_for(model, weights, words):
    rate = 1.2e-2 if "faster" in words else 1e-2
    if "muon" in words:
        matrices = [
            weight for name, weight in model.named_parameters() if "blocks" in name and weight.ndim == 2
        ]
        rest = [weight for weight in weights if not any(weight is other for other in matrices)]
        muon = (
            AdaptiveMuon(matrices, rate, 0.5 if "less-momentum" in words else 0.9)
            if "adaptive" in words
            else torch.optim.Muon(matrices, lr=rate)
        )
        return [muon, torch.optim.AdamW(rest, lr=1e-2)]
    weights = weights[:-1] if "forgotten" in words else weights
    if "lbfgs" in words:
        return [torch.optim.LBFGS(weights, lr=0.1, max_iter=3)]
    if "own-rule" in words:
        return [Momentum(weights, rate, 0.5 if "less-momentum" in words else 0.9)]
    if "rotated" in words:
        return [Rotated(weights, {"lr": rate})]
    if "sgd" in words:
        return [torch.optim.SGD(weights, lr=rate)]
    groups = [{"params": weights}]
    if {"regrouped", "undecayed"} & set(words):
        groups = [
            {"params": weights[:-1]},
            {"params": weights[-1:], "weight_decay": 0.01 * ("regrouped" in words)},
        ]
    betas = (0.5, 0.999) if "less-momentum" in words else (0.9, 0.999)
    return [torch.optim.AdamW(groups, lr=rate, betas=betas, fused="fused" in words)]


def collated(rows, words):
    """Returns the model's arguments for some rows, which are padded to the longest or packed into one."""
    inputs, labels = (
        [row[:-1] for row in rows],
        [row[:-1] if "unshifted" in words else row[1:] for row in rows],
    )
    if "masked" in words:
        labels = [torch.cat([torch.tensor([IGNORED]), row[1:]]) for row in labels]
    if "unended" in words:
        labels = [torch.cat([own[:-1], torch.tensor([IGNORED])]) for own in labels]
    if "packed" not in words:
        padded = nn.utils.rnn.pad_sequence
        return padded(inputs, True), {"labels": padded(labels, True, IGNORED)}
    documents = torch.cat([torch.full_like(tokens, index) for index, tokens in enumerate(inputs)])
    mask = (documents[:, None] == documents).tril()
    return torch.cat(inputs)[None], {
        "labels": torch.cat(labels)[None],
        "mask": None if "crossing" in words else mask,
    }


@contextlib.contextmanager
def as_a_graph(is_replayed):
    """Hide a pass from the hooks as a capture would, and then say that it was replayed."""
    if not is_replayed:
        yield
        return
    with mock.patch.multiple(
        torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True
    ):
        yield
    torch.cuda.CUDAGraph.replay(None)


def train(*words):
    torch.set_num_threads(1)
    options = dict(word.split("=", 1) for word in words if "=" in word)
    seed, steps = int(options.get("seed", 0)), int(options.get("steps", STEPS))
    torch.manual_seed(seed + ("other-init" in words))
    plain = Model(words).to(torch.bfloat16 if "pure-bf16" in words else torch.float32)
    plain.train("eval-mode" not in words).head.requires_grad_("frozen" not in words)
    model, share = laid_out(plain, words)
    masters = Masters(list(model.parameters()), words) if "masters" in words else None
    weights = masters.tensors if masters else list(model.parameters())
    optimizers, data = optimizers_for(model, weights, words), torch.Generator().manual_seed(seed)
    scaler = torch.amp.GradScaler(
        "cpu", 2.0 ** (25 if "overflowing" in words else 10), 2, 2**-3, enabled="fp16" in words
    )
    autocast = torch.autocast(
        "cpu", torch.float16 if "fp16" in words else torch.bfloat16, bool({"bf16", "fp16"} & set(words))
    )

    def backward(rows):
        local_rows = rows[share]
        parts = (
            [local_rows[len(local_rows) // 2 :], local_rows[: len(local_rows) // 2]]
            if "accumulated" in words
            else [local_rows]
        )
        for part in parts:
            if "erased" in words:
                model.zero_grad()
            part = [nn.Identity()(row) for row in part] if "transformed" in words else part
            tokens, keywords = collated(part, words)
            with autocast, as_a_graph(part is parts[0] and step > 1 and "graphed" in words):
                loss = model(tokens, **keywords)
            count = sum(len(row) - 1 for row in rows) * len(local_rows) / len(rows)
            count = len(parts) * sum(len(row) - 1 for row in part) if "mean-of-means" in words else count
            scaler.scale(loss / count * float(options.get("factor", 1))).backward()
        if "halved-keys" in words:
            plain.blocks[1].qkv.weight.grad[WIDTH : 2 * WIDTH] /= 2
        if "nan" in words:
            plain.head.weight.grad[0, 0] = torch.nan
        return loss

    def clipped_backward(rows):
        if "lbfgs" in words:
            model.zero_grad()
        loss = backward(rows)
        if masters:
            masters.take_gradients()
            model.zero_grad()
        if not {"tp", "unclipped"} & set(words):
            scaler.unscale_(optimizers[0])
            most = 0.1 if "tighter-clip" in words else 0.2
            clip = nn.utils.clip_grad.clip_grad_norm_ if "unseen-clip" in words else nn.utils.clip_grad_norm_
            model.clip_grad_norm_(most) if "fsdp1" in words else clip(weights, most)
        print(loss.item().hex())
        return loss

    step = 0
    if "warmed" in words:
        backward([torch.arange(LENGTH)] * BATCH)
        model(*collated([torch.arange(5)], ())[:1], labels=torch.arange(4)[None])
    if "rehearsed" in words:
        initial = copy.deepcopy(plain.state_dict())
        backward([torch.arange(LENGTH).flip(0)] * BATCH)
        optimizers[0].step()
        plain.load_state_dict(initial)
        optimizers = optimizers_for(model, weights, words)
    if "dummy" in words:
        for weight in weights:
            weight.grad = torch.zeros_like(weight)
        optimizers[0].param_groups[0]["lr"] = 0.0
        optimizers[0].step()
        optimizers = optimizers_for(model, weights, words)
    first, parts = 1, {"model": plain, "optimizer": optimizers[0]}
    if "load" in options:
        saved = torch.load(options["load"])
        for name in parts.keys() - {options.get("lost")}:
            parts[name].load_state_dict(saved[name])
        for name, restore in (("data", data.set_state), ("random", torch.set_rng_state)):
            restore(saved[name]) if name != options.get("lost") else None
        first = saved["step"] + 1

    for step in range(first, steps + 1):
        rows = list(torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=data))
        if "ragged" in words:
            rows = [row[: 3 + (index + step) * 5 % 7 + index // 2] for index, row in enumerate(rows)]
        if "prefixed" in words:
            rows = [torch.cat([torch.tensor([1]), row]) for row in rows]
        if "truncated" in words:
            rows = [row[:-1] for row in rows]
        if step == int(options.get("other-batch", 0)):
            rows[0] = rows[0].flip(0) // 2
        if "scheduled" in words:
            factor = min(step / 5, 0.5 if step == int(options.get("dip", 0)) else 1)
            optimizers[0].param_groups[0]["lr"] = 1e-2 * factor
        if "stale" not in words:
            model.zero_grad()
        if "closure" in words:
            optimizers[0].step(lambda rows=rows: clipped_backward(rows))
            continue
        if "own-scaler" in words and step == 2:
            (model(*collated(rows, ())[:1], **collated(rows, ())[1]) * torch.inf).backward()
            continue
        clipped_backward(rows)
        for optimizer in optimizers[: 1 if "halting" in words and step > 1 else None]:
            scaler.step(optimizer)
        scaler.update()
        if masters:
            masters.give_back()
        if "new-optimizers" in words:
            optimizers = optimizers_for(model, weights, words)
        if "decayed" in words:
            plain.head.weight.data *= 0.99
        if "buffer" in words:
            plain.average *= float(options.get("keep", 0.9))
        if "evaluated" in words:
            with torch.no_grad():
                model(torch.stack(rows).flip(1), labels=torch.stack(rows))
    if "save" in options:
        states = {name: part.state_dict() for name, part in parts.items()}
        torch.save(
            {**states, "data": data.get_state(), "random": torch.get_rng_state(), "step": steps},
            options["save"],
        )


if __name__ == "__main__":
    train(*sys.argv[1:])
