"""Copy run folders to W&B. `sync.py` starts a process for that, which alone imports wandb."""
