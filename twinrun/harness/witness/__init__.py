"""The folder that goes on a plain command's PYTHONPATH, so that Python starts the witness in it."""
