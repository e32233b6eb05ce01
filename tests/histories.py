"""Real git repositories with a few commits."""

import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass
class History:
    folder: Path

    def __post_init__(self):
        self.git("init", "--quiet", "--initial-branch=main")

    def git(self, *words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        command = ["git", "-C", self.folder, *identity, *words]
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout.strip()

    def commit(self, subject, file=None, old=None, new=None):
        """With one text in a file replaced, or else with one more line in a file of notes."""
        if file:
            text = (self.folder / file).read_text()
            assert old in text
            (self.folder / file).write_text(text.replace(old, new))
        else:
            with (self.folder / "notes.txt").open("a") as notes:
                print(subject, file=notes)
        self.git("add", "--all")
        self.git("commit", "--quiet", "--message", subject)
        return self.git("rev-parse", "HEAD")
