"""Turn a job script, a command, a YAML recipe or a Megatron log into a model config, for `twinrun init`."""
