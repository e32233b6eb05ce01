"""False alarms and power on real reruns: twinrun's verdict beside the usual methods.

Each set of reruns is split at random into two arms, so any difference found is a false alarm. For power, a
constant shift of 3 sd of the set's window mean is added to the candidate. Every set weighs the same.
"""

import argparse
import csv
import dataclasses
import math
import resource
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import stats

import twinrun
from twinrun import Floor, Run
from twinrun.analysis.comparing.calibration import splits_of
from twinrun.analysis.curves.scaled import curves_of
from twinrun.analysis.curves.window import parse_window

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
SHIFT_SDS = 3
# With this margin nothing is `equivalent`, so a false alarm cannot hide inside it.
NO_MARGIN = 1e-9


@dataclass(frozen=True)
class Reruns:
    name: str
    runs: list[Run]
    logs: np.ndarray
    """(runs, points): ln(loss) in the window."""
    means: np.ndarray
    floor: Floor | None
    """From the other sets of its series."""

    @property
    def sd(self) -> float:
        return float(self.means.std(ddof=1))

    def shifted(self, rows: Sequence[int], shift: float) -> list[Run]:
        return [dataclasses.replace(self.runs[i], values=self.runs[i].values * math.exp(shift)) for i in rows]

    def arms(self, first: Sequence[int], second: Sequence[int], shift: float) -> list[list[Run]]:
        """Cut to one length, since runs that end apart are never `better`, which would hide false alarms."""
        arms = self.shifted(first, 0), self.shifted(second, shift)
        end = min(run.steps[-1] for arm in arms for run in arm)
        return [[up_to(run, end) for run in arm] for arm in arms]


def up_to(run: Run, end: float) -> Run:
    kept = run.steps <= end
    return dataclasses.replace(run, steps=run.steps[kept], values=run.values[kept])


Method = Callable[[Reruns, list[int], list[int], float], int]
"""The sign of the difference found, or 0."""


def load(data: Path = DATA) -> list[Reruns]:
    with (data / "replicates.csv").open(newline="") as file:
        index = list(csv.DictReader(file))
    runs = {
        row["name"]: [
            dataclasses.replace(run, metric=row["metric"], kind=row["metric"].replace(" ", "_"))
            for run in twinrun.read(data / "replicates" / f"{row['name']}.csv")
        ]
        for row in index
    }
    sets = []
    for row in index:
        related = [runs[o["name"]] for o in index if o["series"] == row["series"] and o is not row]
        curves = curves_of(runs[row["name"]], parse_window(None))
        logs, means = curves.values[:, curves.window.points], curves.window.mean(curves.values)
        floor = twinrun.noise_floor(related) if related else None
        sets.append(Reruns(row["name"], runs[row["name"]], logs, means, floor))
    return sets


def ours(with_floor: bool) -> Method:
    def method(reruns: Reruns, first: list[int], second: list[int], shift: float) -> int:
        floor = reruns.floor if with_floor else None
        arms = reruns.arms(first, second, shift)
        return {"worse": 1, "better": -1}.get(
            twinrun.compare(*arms, floor=floor, margin_pct=NO_MARGIN).verdict, 0
        )

    return method


def fixed_tolerance(reruns: Reruns, first: list[int], second: list[int], shift: float) -> int:
    ratios = np.expm1(reruns.logs[second[0]] + shift - reruns.logs[first[0]])
    return int(np.sign(ratios.mean())) if np.abs(ratios).max() > 0.05 else 0


def final_tolerance(reruns: Reruns, first: list[int], second: list[int], shift: float) -> int:
    ratio = math.expm1(reruns.logs[second[0], -1] + shift - reruns.logs[first[0], -1])
    return int(np.sign(ratio)) if abs(ratio) > 0.05 else 0


def outside_two_reruns(reruns: Reruns, first: list[int], second: list[int], shift: float) -> int:
    delta = reruns.means[second[0]] + shift - reruns.means[first[0]]
    return int(np.sign(delta)) if abs(delta) > np.ptp(reruns.means[first]) else 0


def t_across_steps(reruns: Reruns, first: list[int], second: list[int], shift: float) -> int:
    test = stats.ttest_rel(reruns.logs[second[0]] + shift, reruns.logs[first[0]])
    return int(np.sign(test.statistic)) if test.pvalue < 0.05 else 0


def bootstrap_over_runs(reruns: Reruns, first: list[int], second: list[int], shift: float) -> int:
    random = np.random.default_rng(0)
    baseline, candidate = (
        random.choice(reruns.means[arm], (1000, len(arm))).mean(1) for arm in (first, second)
    )
    low, high = np.quantile(candidate + shift - baseline, [0.025, 0.975])
    return int(low > 0) - int(high < 0)


def welch_on_final_loss(reruns: Reruns, first: list[int], second: list[int], shift: float) -> int:
    test = stats.ttest_ind(reruns.logs[second, -1] + shift, reruns.logs[first, -1], equal_var=False)
    return int(np.sign(test.statistic)) if test.pvalue < 0.05 else 0


# Label, runs shown, runs drawn an arm, whether it needs a floor, method.
METHODS = [
    ("A fixed 5 % tolerance at each point", "1v1", 1, False, fixed_tolerance),
    ("A fixed 5 % tolerance on the final loss", "1v1", 1, False, final_tolerance),
    ("Delta larger than the range of two reruns", "2v1", 2, False, outside_two_reruns),
    ("t-test across steps", "1v1", 1, False, t_across_steps),
    ("Bootstrap over runs", "3v3", 3, False, bootstrap_over_runs),
    ("Welch's test on the final loss", "3v3", 3, False, welch_on_final_loss),
    *(("twinrun", f"{size}v{size}", size, False, ours(False)) for size in (2, 3, 5)),
    *(("twinrun with a borrowed floor", f"{size}v{size}", size, True, ours(True)) for size in (1, 2, 3)),
]


def usable(sets: Sequence[Reruns], size: int, with_floor: bool) -> list[tuple[int, Reruns]]:
    return [(i, s) for i, s in enumerate(sets) if len(s.runs) >= 2 * size and (s.floor or not with_floor)]


def error_rates(
    sets: Sequence[Reruns], method: Method, size: int, with_floor: bool, splits: int
) -> np.ndarray:
    """(sets, 2): false alarms and power, in percent."""
    rates = []
    for seed, reruns in usable(sets, size, with_floor):
        found = [
            (method(reruns, *split, 0) != 0, method(reruns, *split, SHIFT_SDS * reruns.sd) == 1)
            for split in splits_of(range(len(reruns.runs)), size, splits, seed)
        ]
        rates.append(100 * np.mean(found, axis=0))
    return np.array(rates)


def equivalence_rates(sets: Sequence[Reruns], size: int, with_floor: bool, splits: int) -> dict[str, float]:
    """`equivalent` in percent of splits, for the default margin and for one within each set's reach."""
    rates = defaultdict(list)
    for seed, reruns in usable(sets, size, with_floor):
        floor = reruns.floor if with_floor else None
        for label, margin in (("0.1 %", 0.1), ("5 sd", 500 * reruns.sd)):
            for truth, shift in (("equal", 0.0), ("at the margin", math.log1p(margin / 100))):
                verdicts = [
                    twinrun.compare(
                        *reruns.arms(first, second, shift),
                        floor=floor,
                        margin_pct=margin,
                    ).verdict
                    for first, second in splits_of(range(len(reruns.runs)), size, splits, seed)
                ]
                rates[f"{label}, {truth}"].append(100 * verdicts.count("equivalent") / len(verdicts))
    return {label: float(np.mean(values)) for label, values in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help="holds replicates.csv and replicates/")
    parser.add_argument("--splits", type=int, default=40, help="for each set")
    arguments = parser.parse_args()
    if not (arguments.data / "replicates.csv").is_file():
        print(f"Skipped: {arguments.data} holds no replicates.csv.")
        return
    sets = load(arguments.data)
    sds = [100 * reruns.sd for reruns in sets]
    print(f"{len(sets)} sets, with an sd from {min(sds):.3f} % to {max(sds):.2f} %.\n")
    print(
        "| Method | Runs | Sets | False alarms % | In the worst set % | Power % |\n|---|---|---|---|---|---|"
    )
    for label, runs, size, with_floor, method in METHODS:
        rates = error_rates(sets, method, size, with_floor, arguments.splits)
        (false_alarms, power), worst = rates.mean(axis=0), rates[:, 0].max()
        print(f"| {label} | {runs} | {len(rates)} | {false_alarms:.1f} | {worst:.0f} | {power:.1f} |")
    columns = {
        "3v3": equivalence_rates(sets, 3, False, arguments.splits),
        "2v2 with a floor": equivalence_rates(sets, 2, True, arguments.splits),
    }
    print(f"\n| `equivalent` %, by margin and truth | {' | '.join(columns)} |\n|---|---|---|")
    for label in columns["3v3"]:
        print(f"| {label} | {' | '.join(f'{rates[label]:.1f}' for rates in columns.values())} |")
    usage = resource.getrusage(resource.RUSAGE_SELF)
    print(
        f"\n{usage.ru_utime + usage.ru_stime:.0f} s of CPU time, {usage.ru_maxrss / 1024:.0f} MB at the peak."
    )


if __name__ == "__main__":
    main()
