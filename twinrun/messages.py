"""Show on standard error what a command is doing."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from twinrun.secrets import redacted


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since the bars redirect it while they are drawn.
        print(redacted(record.getMessage()), file=sys.stderr)


@contextlib.contextmanager
def showing_messages() -> Iterator[None]:
    """Show on standard error what is logged under `twinrun`. Workflows print nothing themselves."""
    logger, handler = logging.getLogger("twinrun"), _ToStandardError()
    if any(isinstance(existing, _ToStandardError) for existing in logger.handlers):
        yield
        return
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
