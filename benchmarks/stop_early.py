"""`stop_early=true` on the study's fault and on its fix."""

SEEDS = (1, 2, 3, 4, 5)
