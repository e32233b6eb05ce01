"""Follow ranks that need little following: the built-in loop's, and a preflight's."""

from twinrun.formats.store import RunFolder
from twinrun.frameworks.megatron.attempts import checkpoints
from twinrun.frameworks.protocol import Watch


class BuiltinWatch(Watch):
    """The built-in loop writes its own metrics and its own state."""

    def __init__(self, stored: RunFolder, attempt: int) -> None:
        self._stored, self._attempt = stored, attempt

    def follow(self) -> int:
        checkpoints.prune(self._stored.checkpoints, self._stored.last_step())
        return self._stored.last_step(self._attempt)

    def on_exit(self, *, succeeded: bool) -> None:
        self.follow()


class PreflightWatch(Watch):
    """A preflight's exit status is all that it has to say."""

    def __init__(self, stored: RunFolder) -> None:
        self._stored = stored

    def follow(self) -> int:
        return 0

    def on_exit(self, *, succeeded: bool) -> None:
        if succeeded:
            self._stored.update(state="finished")
