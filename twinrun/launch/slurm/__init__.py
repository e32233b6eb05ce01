"""Train runs as SLURM jobs. The run folders stay the record; SLURM is only asked what is in its queue."""
