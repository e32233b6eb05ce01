"""A command runs from a frozen copy of its code folder, and each attempt has a copy of its own."""
