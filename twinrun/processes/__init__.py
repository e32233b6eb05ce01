"""Starting and ending processes on this machine. Nothing here imports torch."""
