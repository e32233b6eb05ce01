"""What the launcher must know of torchtitan."""
