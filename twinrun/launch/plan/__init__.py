"""From configs to an experiment, and what it needs next."""
