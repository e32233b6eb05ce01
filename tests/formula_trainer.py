"""A command whose loss is a formula of its learning rate, size and tokens, so that answers are known."""

import argparse
import math
import random

parser = argparse.ArgumentParser()
for name, default in {"seed": 0, "steps": 8, "batch": 100, "size": 1}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
for name, default in {"lr": 0.01, "best": 0.01, "worth": 1.0, "nan-above": 1.0, "scale": 1.0}.items():
    parser.add_argument(f"--{name}", type=float, default=default)
parser.add_argument("--note", default="")
parser.add_argument("--error", help="what it raises in place of logging a NaN")
parser.add_argument("--no-validation", action="store_true")
parser.add_argument("--no-tokens", action="store_true")
given = parser.parse_args()

luck = random.Random(given.seed).gauss(0, 0.003)
luck += random.Random(f"{given.seed} {given.best} {given.worth} {given.lr} {given.size}").gauss(0, 0.0003)
print(f"number of parameters: {given.size}.0M")
for step in range(1, given.steps + 1):
    tokens = step * given.batch
    # Its compute counts `worth` times over, so that is the true multiplier.
    loss = given.scale * (1.5 + 5 * (given.size * tokens * given.worth) ** -0.2)
    loss *= math.exp(luck + 0.01 * math.log(given.lr / given.best) ** 2)
    if given.lr > given.nan_above and step > 1:
        if given.error:
            raise RuntimeError(given.error)
        print(f"step {step}: loss nan, tokens {tokens}")
        break
    print(f"step {step}: loss {loss:.6f}" + f", tokens {tokens}" * (not given.no_tokens))
    if step % 2 == 0 and not given.no_validation:
        print(f"step {step}: val loss {loss * 1.02:.6f}")
