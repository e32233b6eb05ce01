"""Find a set of settings that makes a difference, and from which none can be taken away."""

import bisect
from collections.abc import Callable, Sequence


def needed_among(names: Sequence[str], differs: Callable[[frozenset[str]], bool]) -> list[str]:
    """Find a minimal subset of `names` that still differs.

    All of `names` together must differ. Each name that is needed costs about log2(len(names)) trials.

    The shortest start of the list that differs ends with a needed name. That is kept, and the search goes on
    among those before it.
    """
    needed: list[str] = []
    rest = list(names)
    while rest and not (needed and differs(frozenset(needed))):
        last = bisect.bisect_left(
            range(len(rest) - 1), True, key=lambda end: differs(frozenset([*needed, *rest[: end + 1]]))
        )
        needed, rest = [rest[last], *needed], rest[:last]
    # A name may have been needed only to let another one run, which has since been left out.
    while len(needed) > 1 and (spare := next((n for n in needed if differs(frozenset(needed) - {n})), None)):
        needed.remove(spare)
    return needed
