"""From a config to finished run folders."""
