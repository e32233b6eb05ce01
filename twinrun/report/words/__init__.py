"""What the terminal and the documents say of a result, as plain text."""
