from tensor_commands import command  # noqa: F401
