"""One run: the training loop, its data and its checkpoints. The only importer of torch."""
