"""Turn a job script or a Megatron log into a model config, for `twinrun init`."""
