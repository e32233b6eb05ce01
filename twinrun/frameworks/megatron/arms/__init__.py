"""From a config to the flags, code and data of two arms."""
