"""Hydra YAML and its typed schema."""
