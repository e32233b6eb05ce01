"""What a report hides, the terminal and `--json` hide too."""

import pytest
from synthetic_runs import arm, edited, write_csv

from twinrun.cli import main

SECRET = "correct-horse-battery-staple"


@pytest.mark.parametrize("is_secret", [True, False])
@pytest.mark.parametrize(
    "command", ["compare", "compare --json", "read", "read --json", "read --metric=none"]
)
def test_a_secret_in_a_runs_name_is_not_shown(tmp_path, monkeypatch, capsys, command, is_secret):
    monkeypatch.setenv("MY_SERVICE_TOKEN" if is_secret else "MY_LABEL", SECRET)
    monkeypatch.setenv("COLUMNS", "300")
    # The terminal names a run only if something is wrong with it.
    diverged = [edited(run, slice(700, None), float("nan")) for run in arm(SECRET)]
    old, new = (list(map(str, write_csv(tmp_path, runs))) for runs in (arm("old"), diverged))
    main([*command.split(), *(["-a", *old, "-b", *new] if "compare" in command else new[:1])])
    assert (SECRET in "".join(capsys.readouterr())) != is_secret
