# Nothing but a name: it differs by its own args, env or code.
name: candidate
