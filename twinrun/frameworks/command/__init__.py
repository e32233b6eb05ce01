"""`trainer=command`: any command that prints or logs a loss."""
