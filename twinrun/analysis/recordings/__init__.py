"""Compare recordings: join the ranks' sketches, and find the first stage that differs."""
