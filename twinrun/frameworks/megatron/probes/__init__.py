"""The short runs that `audit` and `diff` look into."""
