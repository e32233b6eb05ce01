"""What recording costs a job of 300 million parameters, beside `torch.save` of the same tensors.

A plain job and a recorded one take their steps in turn, since the machine's speed drifts. Each has one
thread and few tokens. The recorder's work does not grow with the batch, so its share of a real step is less.
"""

import argparse
import contextlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from twinrun.processes.recording import recording_variables

RECORDED, STEPS = 3, 5
IDLE_CALLS = 500


def job(length: int) -> None:
    """Does what each line of standard input names, and prints its CPU seconds, its result and the peak MB."""
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = [torch.nn.TransformerEncoderLayer(1024, 16, 4096, 0.0, batch_first=True) for _ in range(24)]
    model = torch.nn.Sequential(torch.nn.Embedding(4096, 1024), *layers, torch.nn.Linear(1024, 4096))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step() -> float:
        tokens = torch.randint(4096, (1, length + 1))
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1])[0], tokens[0, 1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    def save() -> int:
        """Save the weights before and after a step, and the gradients before and after clipping."""
        size = 0
        for tensors in 2 * [model.state_dict(), [weight.grad for weight in model.parameters()]]:
            with tempfile.NamedTemporaryFile() as file:
                torch.save(tensors, file.name)
                size += Path(file.name).stat().st_size
        return size

    def idle() -> None:
        """Steps of next to no work, in which the cost of the facts can be seen."""
        small = torch.nn.Linear(1, 1)
        stepper = torch.optim.SGD(small.parameters())
        for _ in range(IDLE_CALLS):
            stepper.zero_grad()
            small(torch.ones(1)).backward()
            torch.nn.utils.clip_grad_norm_(small.parameters(), 1.0)
            stepper.step()

    tasks = {
        "step": step,
        "save": save,
        "idle": idle,
        "count": lambda: sum(map(torch.numel, model.parameters())),
    }
    for line in sys.stdin:
        started, result = time.process_time(), tasks[line.strip()]()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
        print(
            json.dumps({"seconds": time.process_time() - started, "result": result, "peak": peak}), flush=True
        )


def start(stack: contextlib.ExitStack, tokens: int, env: dict[str, str]) -> Callable[[str], dict[str, Any]]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = stack.enter_context(
        subprocess.Popen(
            [sys.executable, __file__, "--job", f"--tokens={tokens}"], env=os.environ | env, **pipes
        )
    )

    def ask(task: str) -> dict[str, Any]:
        print(task, file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    return ask


def main(tokens: int) -> None:
    with contextlib.ExitStack() as stack:
        out = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        variables, folder = recording_variables(out, RECORDED)
        plain, recorded = start(stack, tokens, {}), start(stack, tokens, {**variables, "PYTHONPATH": folder})
        print(f"{plain('count')['result']:,} parameters")
        steps = [(plain("step"), recorded("step")) for _ in range(STEPS)]
        assert all(old["result"] == new["result"] for old, new in steps), "the losses differ"
        for number, (old, new) in enumerate(steps, 1):
            ratio = new["seconds"] / old["seconds"]
            times = f"{old['seconds']:.2f} s plain, {new['seconds']:.2f} s, {ratio:.3f}x"
            print(f"Step {number}, {'recorded' if number <= RECORDED else 'not recorded'}: {times}")
        size = sum(file.stat().st_size for file in out.iterdir()) / RECORDED
        old, new = steps[-1]
        print(
            f"Peak memory: {old['peak']:.0f} MB plain, {new['peak']:.0f} MB, {new['peak'] / old['peak']:.3f}x"
        )
        extra = [recorded("idle")["seconds"] - plain("idle")["seconds"] for _ in range(3)]
        print(f"The facts alone: {1e6 * statistics.median(extra) / IDLE_CALLS:.0f} microseconds a step")
        saved = plain("save")
        print(
            f"A step's recording: {size / 1e6:.2f} MB, {saved['result'] / size:.0f}x smaller than the peer's"
        )
        print(f"Peer, torch.save: {saved['result'] / 1e6:.0f} MB and {saved['seconds']:.1f} s a step")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512, help="in a step")
    parser.add_argument("--job", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    (job if arguments.job else main)(arguments.tokens)
