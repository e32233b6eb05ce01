"""Each question from start to end. A workflow returns a typed result and prints nothing."""
