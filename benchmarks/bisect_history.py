"""`twinrun bisect` on 200 commits of the Megatron-LM clone that MEGATRON_LM names, beside `git bisect run`.

`planted` replays them in a scratch clone, with one fault and three commits that cannot be imported. `peer`
gives that history to git, with `twinrun diff` as its test. `real` searches the commits as they are.
With arguments, it runs those parts alone.
"""

import json
import os
import random
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _measure import SECONDS, observe
from _recipes import checkout

LAST, COMMITS = "d98e8a64dd", 200
PLANTED = random.Random(18).randrange(1, COMMITS)
"""The number of real commits before the planted one."""
BROKEN = (99, 100, 101)
"""In the middle, where a search that halves the range looks first."""
FILE, SOUND = "megatron/core/transformer/mlp.py", "return output, output_bias"
FAULTY = "return output * 1.01, output_bias"
ARM = ["arm=tp1", "optimizer=adam"]
REAL_ARM, REAL_CHANGE = ["arm=gtp64", "optimizer=muon"], "4dd85559d2"


def git(clone: Path, *words: str, given: str | None = None) -> str:
    identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid"]
    command = ["git", "-C", str(clone), *identity, *words]
    ran = subprocess.run(command, input=given, capture_output=True, text=True, timeout=SECONDS, check=True)
    return ran.stdout.strip()


def replayed(clone: Path) -> tuple[str, str, str]:
    """The good commit, the planted one and the last."""

    def commit(real: str, parent: str, subject: str, *, is_faulty: bool, is_broken: bool = False) -> str:
        source = git(clone, "show", f"{real}:{FILE}") + "\n"
        assert SOUND in source
        source = source.replace(SOUND, FAULTY if is_faulty else SOUND) + "<<<<<<< HEAD\n" * is_broken
        blob = git(clone, "hash-object", "-w", "--stdin", given=source)
        git(clone, "read-tree", real)
        git(clone, "update-index", "--cacheinfo", f"100644,{blob},{FILE}")
        return git(clone, "commit-tree", "-p", parent, git(clone, "write-tree"), given=subject)

    lines = git(clone, "log", "--reverse", f"-{COMMITS + 1}", "--format=%H %s", LAST).splitlines()
    tip = good = lines[0].split()[0]
    for number, (real, subject) in enumerate((line.split(" ", 1) for line in lines[1:]), 1):
        tip = commit(real, tip, subject, is_faulty=number > PLANTED, is_broken=number in BROKEN)
        if number == PLANTED:
            tip = planted = commit(real, tip, "Scale the MLP's output", is_faulty=True)
    git(clone, "checkout", "--quiet", "--force", tip)
    return good, planted, tip


def search(clone: Path, good: str, bad: str, arm: list[str], expected: str) -> None:
    words = ["bisect", "--good", good, "--bad", bad, f"code.path={clone}", *arm, f"out={clone}-out", "--json"]
    ran = observe(["-m", "twinrun", *words])
    if not ran.output:
        raise SystemExit(ran.errors)
    found = json.loads(ran.output)
    skipped = sum(trial["outcome"] == "cannot run" for trial in found["trials"])
    is_right = str(found["first_bad"]).startswith(expected)
    print(
        f"twinrun bisect: {ran.seconds:.0f} s, {ran.megabytes:.0f} MB, {len(found['trials'])} trials by the "
        f"{found['decided_by']}, {skipped} skipped. {'Right' if is_right else 'NOT AS EXPECTED'}: "
        f"{found['first_bad']} {found['subject']}, in {found['tensors'][:1]}",
        flush=True,
    )


def search_with_git(clone: Path, good: str, bad: str, expected: str) -> None:
    started = time.perf_counter()
    git(clone, "worktree", "add", "--quiet", "--detach", f"{clone}-good", good)
    arms = ["baseline=tp1", *ARM, f"code.path={clone}-good", "arm.code.path=."]
    diff = shlex.join([sys.executable, "-P", "-m", "twinrun", "diff", *arms])
    git(clone, "bisect", "start", bad, good)
    output = git(
        clone, "bisect", "run", "sh", "-c", f"{diff}; status=$?; exit $((status > 1 ? 125 : status))"
    )
    is_right = f"{expected} is the first bad commit" in output
    print(f"  peer: git bisect run: {time.perf_counter() - started:.0f} s. {'Right' if is_right else output}")


def main() -> None:
    parts = sys.argv[1:] or ("planted", "peer", "real")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TWINRUN_CACHE"] = f"{scratch}/cache"
        # An empty cache would first compile Megatron's dataset helpers, which neither search should pay for.
        observe(["-m", "twinrun", "diff", *ARM])
        git(Path(scratch), "clone", "--quiet", "--shared", "--no-checkout", str(checkout()), "clone")
        good, planted, bad = replayed(clone := Path(scratch, "clone"))
        if "planted" in parts:
            search(clone, good, bad, ARM, planted)
        if "peer" in parts:
            search_with_git(clone, good, bad, planted)
        if "real" in parts:
            search(clone, good, LAST, REAL_ARM, REAL_CHANGE)


if __name__ == "__main__":
    main()
