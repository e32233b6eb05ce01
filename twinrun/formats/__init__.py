"""What the layers share: a run's spec, the stored files, and the typed results."""
