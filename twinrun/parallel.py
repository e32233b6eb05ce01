"""Apply one function to many items, on several cores."""

import contextlib
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

_MOST_WORKERS = 8
"""A login node has many cores, and they are not all ours."""

_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")


@contextlib.contextmanager
def mapped(
    function: Callable[[_Item], _Answer], items: Sequence[_Item], *, in_parallel: bool
) -> Iterator[Iterator[_Answer]]:
    """Apply a function to each item, on several cores if `in_parallel`.

    As `map`: the answers come in order, and an item's exception is raised when its turn comes.

    Starting the workers takes about a second, so the caller says whether the work is worth that.
    """
    if not in_parallel or len(items) < 2:
        yield map(function, items)
        return
    # Unlike multiprocessing, it neither forks the caller's threads nor runs the caller's script again.
    import loky

    workers = min(len(items), loky.cpu_count(), _MOST_WORKERS)
    if workers < 2:
        yield map(function, items)
        return
    # Ctrl-C reaches the workers too. The caller handles it, and ends them.
    pool = loky.ProcessPoolExecutor(
        workers, initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_IGN)
    )
    try:
        futures = [pool.submit(function, item) for item in items]
        futures.reverse()
        # Popped, so that an answer is freed once the caller is done with it.
        yield (futures.pop().result() for _ in items)
    except BaseException:
        pool.shutdown(kill_workers=True)
        raise
    pool.shutdown()
