"""Whether two recordings' models were given the same sequences, in any order and on any ranks."""

from collections.abc import Iterator

from twinrun.analysis.recordings.recording import Recording
from twinrun.analysis.tensors.section import Compared
from twinrun.formats.trace import Section


def compare_batches(baseline: Recording, candidate: Recording, step: int) -> Iterator[tuple[Compared, bool]]:
    """With each, whether a difference is certain. Floats may be rounded, and sequences cut, another way."""
    theirs = candidate.batch(step)
    for name, old in baseline.batch(step).items():
        if (new := theirs.get(name)) is None:
            continue
        # As sets, since all the ranks that share a model are given the same sequences.
        expected, read = set(old.fingerprints), set(new.fingerprints)
        unread, others = len(expected - read), len(read - expected)
        words = [f"of {len(expected)} sequences, {unread} were not read, and {others} others were"]
        if old.length != new.length:
            words.append(f"sequences of {new.length} values against {old.length}")
        compared = Compared(
            section=Section(step, "batch"),
            name=name,
            distance=max(unread, others) / max(len(expected), 1),
            differs=expected != read,
            is_bitwise_equal=expected == read,
            signatures=tuple(words),
        )
        yield compared, old.is_exact and new.is_exact and old.length == new.length
