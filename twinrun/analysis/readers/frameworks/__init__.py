"""The standard output of the frameworks that twinrun knows by name."""
