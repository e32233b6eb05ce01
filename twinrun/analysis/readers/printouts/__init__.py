"""The lines that any other training loop prints."""
