"""What starting from one pair saves on the study, against three runs an arm.

The seeds were fixed beforehand.
"""

import argparse
import tempfile

import twinrun
from twinrun.workflows.check import check
from twinrun.workflows.question import Question

SEEDS = (11, 12, 13, 14, 15)
EXPECTED = {
    "before": "worse",
    "after": "equivalent",
    "no_split_control": "equivalent",
    "adam_control": "equivalent",
    "no_split_cost": "worse",
}
RUNS_OF_THE_STUDY, STEPS_OF_SIX_RUNS = 24, 600
FROM_ONE_PAIR = ("replicates=1", "max_replicates=3")


def row(seed: int, out: str) -> str:
    shared, job = (f"seed={seed}", f"out={out}"), ("arm=gtp64", "optimizer=muon")
    passed = check(Question.of([*job, *shared], None))
    assert passed.training
    steps = passed.training.steps_trained + passed.training.steps_reused
    fix = f"{'passes' if passed.passed else 'fails'}, {100 * steps / STEPS_OF_SIX_RUNS:.0f} %"

    words = (*job, "code=megatron-0.19.2", "stop_early=true", *FROM_ONE_PAIR, *shared)
    (found,) = twinrun.run_experiment(*words).comparisons
    steps = 2 * len(found.candidate) * (found.stopped_early.step if found.stopped_early else 100)
    fault = f"`{found.verdict}`, {100 * steps / STEPS_OF_SIX_RUNS:.0f} %"

    study = twinrun.run_experiment("experiment=muon_qkv", *FROM_ONE_PAIR, *shared).comparisons
    right = sum(c.verdict.replace("identical", "equivalent") == EXPECTED[c.name] for c in study)
    runs = len({run.id for c in study for run in (*c.baseline, *c.candidate)})
    return f"| {seed} | {right} of {len(EXPECTED)} | {runs} of {RUNS_OF_THE_STUDY} | {fix} | {fault} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", help="keep the runs there")
    arguments = parser.parse_args()
    print("| Seed | Right verdicts | Runs | `check` on the fix, steps | The loss on the fault, steps |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for seed in SEEDS:
            print(row(seed, arguments.out or scratch), flush=True)


if __name__ == "__main__":
    main()
