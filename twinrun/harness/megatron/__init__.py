"""The only importer of Megatron: flags, model, optimizer and CPU adaptations."""
