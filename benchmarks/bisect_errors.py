"""How often a search by the loss rules out the guilty commit, on seeded synthetic runs.

Each commit of 200 has three runs. Those from the guilty one on are shifted. The plain method calls a commit
bad if its verdict is `worse`, and good otherwise.
"""

import numpy as np
from simulations import NO_MARGIN, SD, arm

import twinrun
from twinrun.analysis.comparing.result import result_of
from twinrun.analysis.search.commits import CommitSearch
from twinrun.analysis.search.sides import side_of
from twinrun.formats.results import ComparisonResult

SEARCHES, COMMITS, RUNS = 300, 200, 3
SHIFTS_IN_SD = (3, 5, 10, 20)


def one_search(random: np.random.Generator, shift: float) -> list[tuple[bool, int]] | None:
    """For our method and the plain one: whether the guilty commit is left, and how many are."""
    guilty, good = random.integers(1, COMMITS + 1), arm(random, RUNS)

    def tried(commit: str) -> ComparisonResult:
        runs = arm(random, RUNS, shift=shift * (int(commit) >= guilty))
        return result_of([twinrun.compare(good, runs, margin_pct=NO_MARGIN)]).comparisons[0]

    if (ends := tried(str(COMMITS))).verdict != "worse":
        return None
    ours, plain = (CommitSearch({str(n): [str(n - 1)] for n in range(1, COMMITS + 1)}) for _ in range(2))
    for _ in range(ours.most_noisy_trials):
        if commit := ours.next_commit():
            ours.mark(commit, side_of(tried(commit), ends, ours.most_noisy_trials))
    while commit := plain.next_commit():
        plain.mark(commit, "differs" if tried(commit).verdict == "worse" else "same")
    return [(str(guilty) in search.candidates, len(search.candidates)) for search in (ours, plain)]


def main() -> None:
    print("shift, sd  searches  wrong %  one commit %  median left  plain, wrong %")
    for shift in SHIFTS_IN_SD:
        random = np.random.default_rng(shift)
        found = np.array([outcome for _ in range(SEARCHES) if (outcome := one_search(random, shift * SD))])
        (is_right, left), plain_is_right = found[:, 0].T, found[:, 1, 0]
        print(
            f"{shift:9}{len(found):10}{100 - 100 * is_right.mean():9.1f}{100 * np.mean(left == 1):14.1f}"
            f"{np.median(left):13.0f}{100 - 100 * plain_is_right.mean():16.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
