"""The process that copies run folders to W&B. Only it imports wandb; `launch.mirror` starts it."""
