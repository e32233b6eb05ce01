"""Train runs on this machine."""
