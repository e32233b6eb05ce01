"""A bigram model of bytes, trained as people's own loops are. It knows nothing of twinrun."""

import argparse
import os
import sys
import time
from pathlib import Path

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--iters", type=int, default=60)
parser.add_argument("--lr", type=float, default=20)
parser.add_argument("--pieces", type=int, default=1, help="of each batch; changes only the order of a sum")
parser.add_argument("--csv", type=Path)
parser.add_argument("--note", default="")
parser.add_argument("--fault", default="")
given = parser.parse_args()
print(f"note={given.note!r} rank={os.environ.get('RANK')}")

text = np.frombuffer(Path("text.txt").read_bytes(), np.uint8) % 32
random = np.random.default_rng(given.seed)
logits = random.normal(0, 0.1, (32, 32)).astype(np.float32)
rows = ["step,loss"]
for step in range(given.iters + 1):
    at = random.integers(len(text) - 1, size=256)
    chances = np.exp(logits[text[at]])
    chances /= chances.sum(1, keepdims=True)
    loss = -np.log(chances[np.arange(256), text[at + 1]]).mean()
    chances[np.arange(256), text[at + 1]] -= 1
    for piece in np.array_split(np.arange(256), given.pieces):
        np.subtract.at(logits, text[at][piece], given.lr * chances[piece] / 256)
    if step == 30 and given.fault in ("crash", "quit"):
        sys.exit(0) if given.fault == "quit" else 1 / 0
    if step == 30 and given.fault == "hang":
        time.sleep(60)
    loss = float("nan") if step >= 30 and given.fault == "nan" else loss
    rows.append(f"{step},{loss}")
    if step % 2 == 0 and not (given.csv or given.fault == "mute") and os.environ.get("RANK", "0") == "0":
        print(f"iter {step}: loss {loss:.6f}, time 3.1ms")
        if step % 10 == 0:
            print(f"step {step}: val loss {loss + 0.1:.6f}")
if given.csv:
    given.csv.write_text("\n".join(rows) + "\n")
