"""Read a user's git repository. Nothing here writes to it, to its index or to its working tree."""

import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from twinrun.errors import InputError

_TIMEOUT_SECONDS = 600
# Set inside a git hook, where they would name another repository.
_HOOK_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
# With these, filling an index of our own would write into `.git`, or start the user's programs.
_WITHOUT_SIDE_EFFECTS = ("core.splitIndex=false", "core.fsmonitor=false", f"core.hooksPath={os.devnull}")
_SUBMODULE_MODE = "160000"


@dataclass(frozen=True)
class Repository:
    folder: Path
    """The repository, or a folder in it."""

    def commit(self, revision: str) -> str:
        """Return the full hash of a commit, branch or tag."""
        self._git("rev-parse", "--git-dir")
        try:
            return self._git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        except InputError:
            is_shallow = self._git("rev-parse", "--is-shallow-repository") == "true"
            fetch = "git fetch --unshallow" if is_shallow else "git fetch"
            raise InputError(
                f"The repository at {self.folder} has no commit, branch or tag `{revision}`. "
                f"Check its spelling, or run `{fetch}` there."
            ) from None

    def subjects(self, commits: Sequence[str]) -> dict[str, str]:
        options = ["--no-walk=unsorted", "--no-show-signature", "--format=%H %s"]
        lines = self._git("log", *options, *commits, "--").split("\n")
        return {commit: subject for commit, _, subject in (line.partition(" ") for line in lines)}

    def has_edits_on(self, commit: str) -> bool:
        """Tell whether the working tree is at this commit, and a tracked file in it has changed."""
        if self._git("rev-parse", "--is-inside-work-tree") != "true":
            return False
        status = self._git(
            "--no-optional-locks", "status", "--porcelain=2", "--branch", "--untracked-files=no"
        )
        lines = status.splitlines()
        return f"# branch.oid {commit}" in lines and not all(line.startswith("#") for line in lines)

    def ignored(self) -> list[str]:
        """List the files and folders that git ignores here, provided that it tracks something here."""
        try:
            listed = self._git("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
            is_tracked = bool(listed and self._git("ls-files", "-z"))
        except InputError:
            return []
        return [name.rstrip("/") for name in listed.split("\0") if name] if is_tracked else []

    def prefix(self) -> str:
        """Return the path of `folder` within the repository."""
        return self._git("rev-parse", "--show-prefix")

    def path_between(self, older: str, newer: str, most: int) -> dict[str, list[str]]:
        """Map each commit after `older` that leads to `newer` to its parents, oldest first."""
        options = ["--ancestry-path", "--topo-order", "--reverse", "--parents", f"--max-count={most}"]
        lines = self._git("rev-list", *options, f"{older}..{newer}", "--").splitlines()
        return {commit: parents for commit, *parents in map(str.split, lines)}

    def export(self, commit: str, target: Path) -> None:
        """Write a commit's files, and those of the submodules that the user has checked out.

        `git archive` would leave out whatever is marked `export-ignore`.
        """
        top = Repository(self.folder / self._git("rev-parse", "--show-cdup"))
        target.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            index = {"GIT_INDEX_FILE": f"{scratch}/index"}
            top._git("read-tree", commit, env=index)
            top._git(f"--work-tree={target}", "checkout-index", "--all", env=index)
        for entry in top._git("ls-tree", "-r", "-z", commit).split("\0"):
            description, _, name = entry.partition("\t")
            if description.startswith(_SUBMODULE_MODE) and (top.folder / name / ".git").exists():
                submodule = Repository(top.folder / name)
                submodule.export(submodule.commit(description.split()[2]), target / name)

    def _git(self, *words: str, env: Mapping[str, str] | None = None) -> str:
        inherited = {name: value for name, value in os.environ.items() if name not in _HOOK_VARIABLES}
        settings = [word for setting in _WITHOUT_SIDE_EFFECTS for word in ("-c", setting)]
        try:
            return subprocess.run(
                ["git", "-C", str(self.folder), *settings, *words],
                env={**inherited, **(env or {})},
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_TIMEOUT_SECONDS,
                check=True,
            ).stdout.rstrip("\n")
        except FileNotFoundError:
            raise InputError("Commits need git, which is not installed.") from None
        except subprocess.TimeoutExpired:
            raise InputError(f"git did not answer within {_TIMEOUT_SECONDS} s in {self.folder}.") from None
        except subprocess.CalledProcessError as error:
            said = " ".join(error.stderr.split()).removeprefix("fatal: ")
            raise InputError(f"code.path: git cannot read a repository at {self.folder}: {said}") from None
