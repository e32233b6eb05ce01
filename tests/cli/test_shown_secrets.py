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


@pytest.mark.parametrize(
    "override",
    [
        f"+arm.args=[--note,{SECRET}]",
        f"+arm.args=[--note=x{SECRET}x]",
        f"+arm.env.ANYTHING={SECRET}",
        "+arm.env.ANYTHING=${oc.env:WANDB_API_KEY}",
        f"arm.name={SECRET}",
        "+arm.env.DATA='https://store.example/data?sv=1&sig=c2lnbmF0dXJl'",
        "+arm.args=['https://store.example/data?sig=c2lnbmF0dXJl']",
        f"trainer=megatron ; +flags.wandb-exp-name={SECRET}",
    ],
)
def test_a_secret_is_neither_stored_nor_shown_under_any_name(override, project, launch, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", SECRET)
    ran = launch(*(() if "megatron" in override else project), *override.split(" ; "), "dry_run=true")
    assert ran.status == 2 and "secret" in ran.stderr, ran.stderr
    assert not any(secret in ran.stdout + ran.stderr for secret in (SECRET, "c2lnbmF0dXJl"))


def test_the_same_words_are_no_secret_under_a_harmless_name(project, launch, monkeypatch):
    monkeypatch.setenv("MY_LABEL", SECRET)
    ran = launch(
        *project, f"+arm.args=[--note,{SECRET},'https://store.example/data?size=12345678']", "dry_run=true"
    )
    assert ran.status == 0 and SECRET in ran.stdout
