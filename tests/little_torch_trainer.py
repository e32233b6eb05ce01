"""A small PyTorch loop with a schedule, accumulation, checkpoints and faults. It knows nothing of twinrun."""

import argparse
from pathlib import Path

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--iters", type=int, default=40)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--decay", type=float, default=0.1)
parser.add_argument("--dropout", type=float, default=0.0)
parser.add_argument("--out", type=Path)
parser.add_argument("--resume", type=Path)
parser.add_argument("--fault", default="")
given = parser.parse_args()

torch.set_num_threads(1)
torch.seed() if given.fault == "unseeded" else torch.manual_seed(given.seed)
layers = [
    torch.nn.Embedding(32, 16),
    torch.nn.Dropout(given.dropout),
    torch.nn.Linear(16, 16),
    torch.nn.Tanh(),
    torch.nn.Dropout(given.dropout),
]
model = torch.nn.Sequential(*layers, torch.nn.Linear(16, 32))
optimizer = torch.optim.AdamW(model.parameters(), weight_decay=given.decay)
text = torch.tensor(list(Path("text.txt").read_bytes())) % 32
done = 0
if given.resume:
    done, weights, moments = torch.load(given.resume)
    model.load_state_dict(weights)
    if given.fault != "moments":
        optimizer.load_state_dict(moments)

for step in range(done + 1, given.iters + 1):
    is_late = step > 0.9 * given.iters
    optimizer.param_groups[0]["lr"] = 0.02 * (1.02 if is_late and given.fault == "late-rate" else 1)
    order = torch.Generator().manual_seed(
        1000 * given.seed + step + (step > 5 and given.fault == "late-data")
    )
    batch = torch.randint(len(text) - 9, (16, 1), generator=order) + torch.arange(8)
    optimizer.zero_grad()
    for at in batch.chunk(given.accumulate):
        loss = torch.nn.functional.cross_entropy(model(text[at]).flatten(0, 1), text[at + 1].flatten())
        (loss if given.fault == "sum" else loss / given.accumulate).backward()
    optimizer.step()
    # As Lightning does, it logs only the last micro-batch's.
    print(f"step {step} loss {loss.item():.7f}")
    if given.out and step % 10 == 0:
        torch.save((step, model.state_dict(), optimizer.state_dict()), given.out / f"{step}.pt")
