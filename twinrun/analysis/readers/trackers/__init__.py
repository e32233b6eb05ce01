"""What experiment trackers store, and the run folders of twinrun itself."""
