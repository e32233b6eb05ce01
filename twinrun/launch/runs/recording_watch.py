"""Follow one of `diff`'s runs, which the recorder stops after its recorded steps."""

from twinrun.formats.facts import JobFacts
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import RunFolder
from twinrun.frameworks.protocol import Watch

# A log may count from 0, or print the loss before the first update.
_STEPS_OF_GRACE = 2


class RecordingWatch(Watch):
    """It needs no loss. The trainer's own watch only tells when a job goes on without the recorder."""

    def __init__(self, run: RunSpec, stored: RunFolder, of_trainer: Watch) -> None:
        self._run, self._stored, self._of_trainer = run, stored, of_trainer
        self._facts = JobFacts(stored.recording)

    def follow(self) -> int:
        facts = self._facts.refresh()
        if facts.steps and not facts.failure:
            return facts.steps
        logged = self._of_trainer.follow()
        self.should_stop = bool(facts.failure) or logged > self._run.final_step + _STEPS_OF_GRACE
        return min(logged, self._run.last_step)

    def on_exit(self, *, succeeded: bool) -> None:
        """Store that it finished, even with nothing recorded. `diff` says what that means."""
        self.follow()
        if succeeded or self.should_stop or self._facts.steps >= self._run.final_step:
            self._stored.update(state="finished")
