"""How many harmless changes of a small job get a finding from recordings, with no reruns."""

import argparse
import collections
import itertools
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from twinrun.workflows.diff_records import diff_records

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from forked_jobs import Job, forked_jobs

Pair = tuple[str, Job, Job, str]

PRECISIONS = ("fp32", "bf16", "fp16")
OWN = (
    "accumulated",
    "packed",
    "packed accumulated",
    "ddp",
    "fsdp2",
    "fsdp1",
    "checkpointed",
    "compiled",
    "resumed",
)
OF_TRAINER = ("accumulated", "packed", "left", "eager", "checkpointed", "resumed")


def own_pairs(job: Callable[..., Job], folder: Path, seeds: range) -> Iterator[Pair]:
    for seed, precision, change in itertools.product(seeds, PRECISIONS, OWN):
        # Compiling takes longer than all the rest.
        if change == "compiled" and seed != seeds[0]:
            continue
        baseline = f"ragged {precision} seed={seed} steps=6"
        if change == "resumed":
            saved = folder / f"{seed}-{precision}.pt"
            job(f"{baseline} steps=2 save={saved}", steps=None)
            change = f"load={saved}"
        yield precision, job(baseline, steps=5), job(f"{baseline} {change}"), f"{baseline} {change}"


def trainer_pairs(job: Callable[..., Job], folder: Path, seeds: range) -> Iterator[Pair]:
    for seed, precision, change in itertools.product(seeds, PRECISIONS[:2], OF_TRAINER):
        baseline, out = f"{precision} seed={seed}", folder / f"{seed}-{precision}"
        change = f"load={out}/checkpoint-2" if change == "resumed" else change
        yield (
            precision,
            job(f"{baseline} out={out}", steps=5),
            job(f"{baseline} {change}"),
            f"Trainer {baseline} {change}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=1)
    first = parser.parse_args().first_seed
    outcomes = collections.Counter()
    parts = (("recorded_job", own_pairs, 4), ("recorded_trainers", trainer_pairs, 1))
    for script, pairs, seeds in parts:
        with tempfile.TemporaryDirectory() as scratch, forked_jobs(script, scratch) as job:
            for precision, baseline, candidate, words in pairs(
                job, Path(scratch), range(first, first + seeds)
            ):
                result = diff_records(baseline.folder, candidate.folder)
                outcome = "flagged" if result.findings else "no answer" if result.incomplete else "clean"
                outcomes[precision, outcome] += 1
                if outcome != "clean":
                    print(words, result.findings[:1], result.incomplete, flush=True)
        print(dict(outcomes), flush=True)


if __name__ == "__main__":
    main()
