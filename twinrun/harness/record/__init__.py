"""The recorder. This folder goes on a job's PYTHONPATH, so it holds no name that could shadow the user's."""

from twinrun.harness.record.twinrun_recorder import install

__all__ = ["install"]
