"""One run's folder: creating it, training into it, and reusing it."""
