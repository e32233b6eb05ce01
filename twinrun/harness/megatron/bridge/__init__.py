"""What runs inside a rank of Megatron-Bridge. `source.load` must run before the rest is imported."""
