"""Compare two arms tensor by tensor: their update rules, a few recorded steps, or two checkpoints."""
