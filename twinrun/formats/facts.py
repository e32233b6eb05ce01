"""The facts of every step of a job, which can be read while it runs. This needs only the standard library.

Each attempt of each rank appends to `facts-RANK-ATTEMPT.jsonl` in the recording's folder: a header, then a
`Fact` for each call of each optimizer, and perhaps a `failure`.
"""

import collections
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from twinrun.formats.stored_files import DamagedError, versioned

FORMAT_VERSION = 2
"""Of the whole recording. Format 1 has no facts."""
_BYTES_AT_ONCE = 1 << 18

Digest = tuple[int, int]
"""The sum of some tokens' hashes, and their count. Both add up over any split of a batch."""


class Fact(TypedDict, total=False):
    """One line. A key is left out where it is unknown, or says nothing new."""

    optimizer: int
    """Numbered in the order of their first steps. The first has the batch."""
    count: int | None
    """The steps that the optimizer itself has counted."""
    is_skipped: bool
    """The gradients overflowed, and the weights stayed as they were."""
    given: Digest
    """The model's input, less what an attention mask hides. A row of floats counts as one token."""
    row_length: int
    """That of all the rows, or 0 if `given` holds no padding."""
    reached: Digest
    """The tokens whose embedding got a gradient, which padding does not."""
    random: int
    """A hash of the generators' states around the forward passes, if those drew from them."""
    erased: int
    """Backward passes whose gradients `zero_grad` erased before the step."""
    is_cleared: bool
    """`zero_grad` was called since the last step."""
    data_rank: int | None
    kinds: list[str]
    members: list[list[str]]
    """The names in each group of parameters."""
    groups: list[dict[str, float]]
    """The settings of each group that have changed, such as `lr`."""


@dataclass(frozen=True)
class Batch:
    """What all the ranks trained on in one iteration: a step, or a try at one that was skipped."""

    step: int
    given: Digest | None
    row_length: int | None
    reached: Digest | None
    random: frozenset[int]
    erased: int
    is_cleared: bool
    repeats: tuple[int, int] | None
    """Two ranks that should have read other data, and read the same."""
    is_alike_on_all_ranks: bool


@dataclass
class Group:
    """Parameters that an optimizer gives the same settings."""

    members: tuple[str, ...]
    kinds: tuple[str, ...]
    settings: dict[int, dict[str, float]] = field(default_factory=dict)
    """By step."""


class BatchMatch(NamedTuple):
    compared: int
    """The iterations whose batches were shown to be equal or to differ."""
    first_different: int | None
    """The baseline's step."""


class JobFacts:
    """The facts of all the ranks and attempts in a folder, which need not exist yet."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.steps = 0
        """The last that all ranks have taken."""
        self.resumed_at = 0
        """The steps that the job is said to have taken before its first attempt here."""
        self.batches: dict[int, Batch] = {}
        """By iteration."""
        self.iterations: dict[int, int] = {}
        """That of each step."""
        self.counts: dict[int, int] = {}
        """The optimizer's own, after each step."""
        self.groups: dict[object, Group] = {}
        self.failure: str | None = None
        self._attempts: dict[int, dict[int, _RankFile]] = collections.defaultdict(dict)
        self._paths: set[Path] = set()
        self.refresh()

    def refresh(self) -> "JobFacts":
        """Read the lines that were added since the last call."""
        for path in sorted(set(self.folder.glob("facts-[0-9]*-[0-9]*.jsonl")) - self._paths):
            rank, number = path.stem.split("-")[1:3]
            if rank.isdecimal() and number.isdecimal():
                self._paths.add(path)
                self._attempts[int(number)][int(rank)] = _RankFile(path)
        for attempt, ranks in sorted(self._attempts.items()):
            # A little of each rank in turn, so that memory does not grow with ranks times steps.
            while sum(self._read(file, attempt) for file in ranks.values()):
                self._combine(ranks)
        return self

    def _read(self, file: "_RankFile", attempt: int) -> bool:
        lines = file.new_lines()
        try:
            for line in lines:
                self._take(file, attempt, line)
        except (ValueError, TypeError, KeyError, IndexError, AttributeError) as error:
            raise DamagedError(file.path, repr(error)) from None
        return bool(lines)

    def _take(self, file: "_RankFile", attempt: int, line: bytes) -> None:
        if not file.ranks:
            header = versioned(file.path, line, newest=FORMAT_VERSION)
            file.ranks, file.start = int(header["ranks"]), int(header["resumed_at"])
            self.resumed_at = file.start if attempt == 1 else self.resumed_at
            return
        fact = json.loads(line)
        if "failure" in fact:
            self.failure = str(fact["failure"])
            return
        number, is_step = fact["optimizer"], not fact.get("is_skipped")
        if not file.steps:
            if attempt > 1 and not file.start and fact.get("count"):
                file.start = fact["count"] - is_step
            file.iteration = self.iterations.get(file.start, file.start)
        step = file.steps.setdefault(number, file.start) + 1
        file.steps[number] += is_step
        if "members" in fact:
            groups = [Group(tuple(members), tuple(fact["kinds"])) for members in fact["members"]]
            file.groups[number] = [
                (self.groups.setdefault((number, index, group.members), group), {})
                for index, group in enumerate(groups)
            ]
        for index, (group, settings) in enumerate(file.groups.get(number, ()) if is_step else ()):
            changed = fact["groups"][index] if "groups" in fact else {}
            settings.update({key: float(value) for key, value in changed.items()})
            group.settings[step] = dict(settings)
        file.data_rank = fact.get("data_rank", file.data_rank)
        if not number:
            file.iteration += 1
            digests = {
                key: (int(fact[key][0]), int(fact[key][1])) for key in ("given", "reached") if key in fact
            }
            file.waiting.append((file.iteration, step, {**fact, **digests}))

    def _combine(self, ranks: dict[int, "_RankFile"]) -> None:
        files = list(ranks.values())
        while len(files) >= files[0].ranks and all(file.waiting for file in files):
            iteration, step, first = files[0].waiting[0]
            facts = {rank: (file.data_rank, file.waiting.popleft()[2]) for rank, file in ranks.items()}
            self.batches[iteration] = _batch(step, facts)
            if not first.get("is_skipped"):
                self.steps, self.iterations[step] = step, iteration
                self.counts.update({step: int(first["count"])} if first.get("count") is not None else {})


class _RankFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.ranks = self.start = self.iteration = self._offset = 0
        self.data_rank: int | None = None
        self.steps: dict[int, int] = {}
        self.groups: dict[int, list[tuple[Group, dict[str, float]]]] = {}
        self.waiting: collections.deque[tuple[int, int, Any]] = collections.deque()

    def new_lines(self) -> list[bytes]:
        """Return some whole lines. The rank may be in the middle of the last."""
        with self.path.open("rb") as file:
            file.seek(self._offset)
            lines = [line for line in file.readlines(_BYTES_AT_ONCE) if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        return lines


def _batch(step: int, facts: dict[int, tuple[int | None, Fact]]) -> Batch:
    readers = {rank: pair for rank, pair in facts.items() if "given" in pair[1]}
    # The ranks that share one model are given the same tokens.
    distinct = {(data_rank, fact["given"]): rank for rank, (data_rank, fact) in reversed(readers.items())}
    parts = [facts[rank][1] for rank in sorted(distinct.values())]
    by_tokens = collections.defaultdict(list)
    for (_, given), rank in distinct.items():
        by_tokens[given].append(rank)
    lengths = {fact.get("row_length") for fact in parts}
    return Batch(
        step=step,
        given=total([fact["given"] for fact in parts]),
        row_length=lengths.pop() if len(lengths) == 1 else None,
        reached=total([fact.get("reached") for fact in parts]),
        random=frozenset(fact["random"] for _, fact in facts.values() if "random" in fact),
        erased=max(int(fact.get("erased", 0)) for _, fact in facts.values()),
        is_cleared=all(fact.get("is_cleared", True) for _, fact in facts.values()),
        repeats=next(((min(ranks), max(ranks)) for ranks in by_tokens.values() if len(ranks) > 1), None),
        is_alike_on_all_ranks=len(readers) == len(facts) > 1 and len(by_tokens) == 1,
    )


def total(digests: list[Digest | None]) -> Digest | None:
    """Add up the ranks' digests, if all are known."""
    known = [digest for digest in digests if digest]
    if not known or len(known) < len(digests):
        return None
    return sum(digest[0] for digest in known), sum(digest[1] for digest in known)


def is_same_batch(old: Batch, new: Batch) -> bool | None:
    """Tell whether two jobs trained on the same tokens. None if padding alone may be what differs."""
    if not (old.given and new.given):
        return None
    if old.given == new.given or (old.reached and old.reached == new.reached):
        return True
    is_cut_alike = old.given[1] == new.given[1] or (old.row_length == new.row_length is not None)
    return False if is_cut_alike or (old.reached and new.reached) else None


def paired_batches(baseline: JobFacts, candidate: JobFacts, offset: int = 0) -> list[tuple[Batch, Batch]]:
    """Pair the iterations. The candidate's step n is the baseline's step n + `offset`.

    A skipped step uses up its batch, and sound jobs may skip different ones. So this goes by iteration.
    """
    first = max(baseline.resumed_at, candidate.resumed_at + offset)
    shift = baseline.iterations.get(first, first) - candidate.iterations.get(first - offset, first - offset)
    return [
        (baseline.batches[iteration + shift], batch)
        for iteration, batch in sorted(candidate.batches.items())
        if iteration + shift in baseline.batches
    ]


def compare_batches(baseline: JobFacts, candidate: JobFacts, offset: int = 0) -> BatchMatch:
    """Find the first step at which two jobs, which may still be running, read other tokens."""
    answers = [
        (old.step, is_same_batch(old, new)) for old, new in paired_batches(baseline, candidate, offset)
    ]
    # A warm-up pass that a script discards by hand counts in its first batch, so that alone proves nothing.
    if answers and answers[0][1] is False and (len(answers) == 1 or answers[1][1]):
        answers = answers[1:]
    first_different = next((step for step, is_same in answers if is_same is False), None)
    return BatchMatch(sum(is_same is not None for _, is_same in answers), first_different)
