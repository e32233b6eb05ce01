"""Print what a launch is about to do."""

from rich.console import Console

from twinrun.formats.preview import DryRun, Preview
from twinrun.report.terminal import print_line, print_plain, print_table
from twinrun.report.terminal.audit import print_audit


def print_preview(console: Console, preview: Preview) -> None:
    for each in preview.comparisons:
        print_line(console, each.title, "bold")
        for note in each.notes:
            print_line(console, note)
        if each.differences:
            print_table(console, ["resolved setting", each.baseline, each.candidate], each.differences)
        else:
            print_line(console, "The arms resolve to the same settings, so this measures run-to-run noise.")
        console.print()
        if each.audit:
            print_audit(console, each.audit, brief=True)
            console.print()
    for line in preview.cost:
        print_line(console, line)


def print_dry_run(console: Console, dry_run: DryRun) -> None:
    for each in dry_run.commands:
        print_line(console, each.title, "bold")
        print_line(console, f"  {each.command}")
    for script in dry_run.scripts:
        print_plain(console, script)
    if not dry_run.refusal:
        print_line(console, dry_run.summary)
