"""`twinrun audit`: does any weight get another update rule in the candidate?"""

import argparse

from rich.console import Console

from twinrun.cli._flags import add_json_argument, print_json
from twinrun.cli._overrides import add_override_arguments
from twinrun.report.terminal.audit import print_audit
from twinrun.workflows.audit import audit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_override_arguments(parser)
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    result = audit(*arguments.overrides, config_dir=arguments.config_dir)
    if arguments.json:
        print_json(result.to_json())
    else:
        print_audit(Console(), result)
    return int(bool(result.findings))
