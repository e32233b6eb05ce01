"""The cost of an emulated GTP64 step, beside a TP1 step of the same model."""

import os
import statistics
import time
from pathlib import Path
from typing import Any

from twinrun.configs.compose import compose
from twinrun.formats.spec import RunSpec
from twinrun.frameworks.megatron.arms.pairs import first_runs
from twinrun.processes.programs import Call
from twinrun.processes.workers import Workers

ROUNDS = 3
STEPS = 30
SECONDS = 600


def step_seconds(spec: dict[str, Any]) -> list[float]:
    """Runs in a worker. The CPU time of each step."""
    from twinrun.harness.data import Text
    from twinrun.harness.megatron.ranks import build_trainer
    from twinrun.harness.megatron.train import train_one_step

    run = RunSpec.from_json(spec)
    assert run.data
    trainer, text = build_trainer(run, "", {}), Text.open(run.data)
    seconds = []
    for _ in range(STEPS):
        started = time.process_time()
        train_one_step(trainer, text, order=0)
        seconds.append(time.process_time() - started)
    return seconds


def main() -> None:
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    print(f"{'release':<18}{'TP1 ms':>8}{'GTP64 ms':>10}{'ratio':>7}{'over 100 steps':>16}")
    with Workers() as workers:
        for release in ("megatron-0.19.2", "megatron-0.21.0"):
            arms = first_runs(compose(["arm=gtp64", "optimizer=muon", f"code={release}"]).shared)
            rounds = [
                [
                    workers.start(run, Call("emulated_step:step_seconds", {"spec": run.to_json()})).result(
                        SECONDS
                    )
                    for run in arms
                ]
                for _ in range(ROUNDS)
            ]
            # The first step plays all 64 ranks, so it is counted apart.
            first = [statistics.median(timings[arm][0] for timings in rounds) for arm in (0, 1)]
            later = [
                statistics.median(step for timings in rounds for step in timings[arm][1:]) for arm in (0, 1)
            ]
            whole = (first[1] + 99 * later[1]) / (first[0] + 99 * later[0])
            times = f"{1e3 * later[0]:8.1f}{1e3 * later[1]:10.1f}"
            print(f"{release:<18}{times}{later[1] / later[0]:7.2f}{whole:16.2f}")


if __name__ == "__main__":
    main()
