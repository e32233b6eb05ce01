"""What runs inside a rank of torchtitan. Only this package imports it."""
