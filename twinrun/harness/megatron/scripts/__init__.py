"""Training scripts that run on their own."""
