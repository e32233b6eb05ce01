"""All that twinrun knows of Megatron outside a rank. Nothing here imports Megatron."""
