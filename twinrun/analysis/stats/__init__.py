"""Statistics of one number a run: intervals, verdicts, floors and power."""
