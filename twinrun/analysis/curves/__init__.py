"""Runs as curves: brought onto one grid and one scale, and averaged over a window."""
