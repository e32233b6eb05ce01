"""From a log's records to runs: restarts, replayed steps, hidden NaNs, axes and guards."""
