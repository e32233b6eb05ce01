"""Logs in, verdicts out: readers -> Run -> align -> estimate -> Comparison -> report."""
