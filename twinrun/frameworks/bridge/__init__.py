"""`trainer=bridge`: a recipe of Megatron-Bridge, with its dotted overrides."""
