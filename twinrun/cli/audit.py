"""`twinrun audit`: does any weight get another update rule in the candidate, or is one job at fault?"""

import argparse
from pathlib import Path

from rich.console import Console

from twinrun.cli._flags import add_json_argument, print_json
from twinrun.cli._overrides import add_override_arguments
from twinrun.errors import InputError
from twinrun.report.terminal.audit import print_audit, print_job_audit
from twinrun.workflows.audit import audit
from twinrun.workflows.audit_records import audit_records


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_override_arguments(parser)
    parser.add_argument(
        "--records", type=Path, metavar="DIR", help="find what one recorded job shows by itself"
    )
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.records:
        return _of_a_recording(arguments)
    result = audit(*arguments.overrides, config_dir=arguments.config_dir)
    if arguments.json:
        print_json(result.to_json())
    else:
        print_audit(Console(), result)
    return int(bool(result.findings))


def _of_a_recording(arguments: argparse.Namespace) -> int:
    if arguments.overrides or arguments.config_dir:
        raise InputError("--records audits what was recorded, and takes no overrides. Leave them out.")
    result = audit_records(arguments.records)
    if arguments.json:
        print_json(result.to_json())
    else:
        print_job_audit(Console(), result)
    return 1 if result.findings else 0 if result.parameters_compared else InputError.exit_status
