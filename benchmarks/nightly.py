"""`twinrun track` on real reruns: the sets of 20 or more, in random order, as if each run were a night.

The peer alarms when a night is more than 2 sd from the mean of the last 8. A jump adds 3 sd of the set's
window mean to every night from the 13th. A drift adds 0.25 sd more each night from the 9th.
"""

import argparse
from pathlib import Path

import numpy as np
from verdicts import DATA, NO_MARGIN, SHIFT_SDS, Reruns, load, up_to

import twinrun
from twinrun.analysis.comparing.rules import DIFFERENT
from twinrun.analysis.nightly.control_chart import LEARNING_NIGHTS, Night, replay
from twinrun.analysis.nightly.history import History

NIGHTS, JUMP_AT, DRIFT_SDS, FLOOR_NIGHTS = 20, 12, 0.25, 16


def ours(means: np.ndarray) -> np.ndarray:
    return np.array(
        [reading.alarms for reading in replay([Night({"window": mean}) for mean in means.tolist()])]
    )


def last_nights(means: np.ndarray) -> np.ndarray:
    before = np.lib.stride_tricks.sliding_window_view(means[:-1], LEARNING_NIGHTS)
    beyond = np.abs(means[LEARNING_NIGHTS:] - before.mean(axis=1)) > 2 * before.std(axis=1, ddof=1)
    return np.append(np.zeros(LEARNING_NIGHTS, bool), beyond)


def alarm_rates(sets: list[Reruns], orders: int) -> np.ndarray:
    """(ours and the peer, 3), in percent: false alarms a night, jumps found in 3 nights, and drifts in 12."""
    random, found = np.random.default_rng(0), []
    nights = np.arange(NIGHTS)
    for reruns in sets:
        for _ in range(orders):
            means = random.permutation(reruns.means)[:NIGHTS]
            jumped = means + SHIFT_SDS * reruns.sd * (nights >= JUMP_AT)
            drifted = means + DRIFT_SDS * reruns.sd * (nights - LEARNING_NIGHTS + 1).clip(min=0)
            found.append(
                [
                    (
                        chart(means)[LEARNING_NIGHTS:].mean(),
                        chart(jumped)[JUMP_AT : JUMP_AT + 3].any(),
                        chart(drifted)[LEARNING_NIGHTS:].any(),
                    )
                    for chart in (ours, last_nights)
                ]
            )
    return 100 * np.mean(found, axis=0)


def floor_rates(sets: list[Reruns], orders: int) -> np.ndarray:
    """In percent, at 2v2 with a history of 16 other runs as the floor: false alarms, power, and passes."""
    random, found = np.random.default_rng(1), []
    for reruns in sets:
        end = min(run.steps[-1] for run in reruns.runs)
        for _ in range(orders):
            order = random.permutation(len(reruns.runs)).tolist()
            history = History(metric=reruns.runs[0].metric, window="50%:100%")
            for row in order[4 : 4 + FLOOR_NIGHTS]:
                history = history.with_run(up_to(reruns.runs[row], end))
            floor = history.floor()
            arms = [
                [[up_to(run, end) for run in arm] for arm in reruns.arms(order[:2], order[2:4], shift)]
                for shift in (0.0, SHIFT_SDS * reruns.sd)
            ]
            same, shifted = (twinrun.compare(*both, floor=floor, margin_pct=NO_MARGIN) for both in arms)
            gated = twinrun.compare(*arms[0], floor=floor)
            found.append(
                (
                    same.verdict in DIFFERENT,
                    shifted.verdict == "worse",
                    gated.meets("no-regression"),
                    gated.meets("not-worse"),
                )
            )
    return 100 * np.mean(found, axis=0)


def large_sets(data: Path = DATA) -> list[Reruns]:
    return [reruns for reruns in load(data) if len(reruns.runs) >= NIGHTS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help="holds replicates.csv and replicates/")
    parser.add_argument("--orders", type=int, default=200, help="for each set")
    arguments = parser.parse_args()
    if not (arguments.data / "replicates.csv").is_file():
        print(f"Skipped: {arguments.data} holds no replicates.csv.")
        return
    sets = large_sets(arguments.data)
    print(f"{len(sets)} sets, in {arguments.orders} orders each.\n")
    print("| Chart | False alarms a night % | Jump found % | Drift found % |\n|---|---|---|---|")
    labels = "twinrun track", "Beyond 2 sd of the last 8 nights"
    for label, rates in zip(labels, alarm_rates(sets, arguments.orders), strict=True):
        print(f"| {label} | {' | '.join(f'{rate:.1f}' for rate in rates)} |")
    alarms, power, lenient, strict = floor_rates(sets, arguments.orders)
    print(f"\n2v2 with the history as its floor: {alarms:.1f} % false alarms and {power:.1f} % power.")
    print(f"Unchanged arms pass no-regression {lenient:.1f} % of the time, and not-worse {strict:.1f} %.")


if __name__ == "__main__":
    main()
