"""Stand-ins in plain torch for the GPU libraries that Megatron calls. None of them imports Megatron."""
