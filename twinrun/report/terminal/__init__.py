"""Results on the terminal. Nothing here imports NumPy, so a stored result shows at once."""

from twinrun.report.terminal.lines import print_line, print_plain, print_table, print_warnings, text
from twinrun.report.terminal.result import print_result

__all__ = ["print_line", "print_plain", "print_result", "print_table", "print_warnings", "text"]
