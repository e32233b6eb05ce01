"""Start, follow and resume one try at a Megatron run."""
