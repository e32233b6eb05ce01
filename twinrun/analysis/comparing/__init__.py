"""From two arms of runs to a verdict. `procedure.compare` is the way in."""
