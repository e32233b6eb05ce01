"""What the launcher must know of a trainer, behind one protocol."""
