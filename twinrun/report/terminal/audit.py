"""Show an audit on the terminal."""

from collections.abc import Sequence

from rich.console import Console

from twinrun.formats.audit import Audit
from twinrun.report.terminal import print_line, print_table
from twinrun.wording import plural

_MOST_NAMES = 4


def print_audit(console: Console, result: Audit, *, brief: bool = False) -> None:
    """Print an audit's findings.

    `brief` leaves out the notes and what was not checked, unless that is everything.
    """
    title = f"Audit of {result.candidate} against {result.baseline}"
    findings, compared = result.findings, plural(result.parameters_compared, "parameter")
    if not result.parameters_compared:
        print_line(console, f"{title}: not done", "yellow")
    elif findings:
        differing = len({name for finding in findings for name in finding.parameters})
        print_line(console, f"{title}: another update rule for {differing} of {compared}", "bold red")
        _print_rules(console, result)
    else:
        print_line(console, f"{title}: no findings in the update rules of {compared}", "bold")
        print_line(console, "That does not show that the arms train alike.")
    for record in result.records:
        more = f" (and {record.count - 1} like it)" if record.count > 1 else ""
        print_line(
            console, f"Megatron's {record.level} in {getattr(result, record.arm)}: {record.message}{more}"
        )
    if not brief:
        for note in result.notes:
            print_line(console, note)
    if not brief or not result.parameters_compared:
        print_not_checked(console, result.not_checked)


def print_job_audit(console: Console, result: Audit, *, brief: bool = False) -> None:
    """Show what one recorded job shows by itself. `brief` leaves out the last gap, which every audit has."""
    faults: dict[tuple[str, str], list[str]] = {}
    for finding in result.findings:
        faults.setdefault((finding.rule, finding.candidate), []).append(finding.parameter)
    outcome = plural(len(faults), "finding") if faults else "no findings"
    print_line(console, f"Audit of {result.candidate}: {outcome}", "bold red" if faults else "bold")
    for (rule, found), names in faults.items():
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        print_line(console, f"{rule}: {', '.join(names[:_MOST_NAMES])}{more}", "bold")
        print_line(console, f"  {found}", "yellow")
    for note in result.notes:
        print_line(console, note)
    if gaps := result.not_checked[: -1 if brief else None]:
        print_not_checked(console, gaps)


def _print_rules(console: Console, result: Audit) -> None:
    # A name has a line of its own, since a narrow column would break it in two.
    by_parameter: dict[str, list[list[str]]] = {}
    for finding in result.findings:
        by_parameter.setdefault(finding.parameter, []).append(
            [finding.rule, finding.baseline, finding.candidate]
        )
    alike: dict[str, list[str]] = {}
    for name, rules in by_parameter.items():
        alike.setdefault(repr(sorted(rules)), []).append(name)
    for names in alike.values():
        console.print()
        for name in names:
            print_line(console, name, "bold")
        print_table(console, ["rule", result.baseline, result.candidate], sorted(by_parameter[names[0]]))
    console.print()


def print_not_checked(console: Console, gaps: Sequence[str]) -> None:
    print_line(console, "Not checked:", "bold")
    for gap in gaps:
        print_line(console, f"- {gap}")
