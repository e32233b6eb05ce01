"""Megatron's `audit` and live `diff`, and the short runs that they look into."""
