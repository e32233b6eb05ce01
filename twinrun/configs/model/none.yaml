# The trainer brings its own model.
flags: {}
