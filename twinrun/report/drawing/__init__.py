"""Charts, with matplotlib."""
