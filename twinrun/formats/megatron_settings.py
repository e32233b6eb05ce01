"""The Megatron settings that decide which tokens a run sees, spelled as Megatron resolves and logs them."""

from collections.abc import Mapping

DECIDE_THE_BATCH_SIZE = ("global_batch_size", "rampup_batch_size", "step_batch_size_schedule")
DECIDE_THE_SAMPLES = (
    *("seq_length", "split", "mock_data"),
    *("data_path", "train_data_path", "data_args_path", "per_split_data_args_path"),
    *("tokenizer_type", "tokenizer_model", "vocab_file", "merge_file"),
)
DECIDE_THE_DATA = (
    "seed",
    *DECIDE_THE_BATCH_SIZE,
    *DECIDE_THE_SAMPLES,
    *("vocab_size", "dataloader_type", "train_iters", "train_samples", "exit_interval", "iterations_to_skip"),
)
"""Two runs that differ in one of these do not see the same batches.

A run folder stores a digest of some of them, so the order and choice of those must not follow this list.
"""


def without_unused(settings: Mapping[str, str]) -> dict[str, str]:
    """Leave out the global batch size that Megatron derives from the layout, if a schedule overrides it."""
    is_scheduled = settings.get("step_batch_size_schedule", "None") != "None"
    return {
        name: value for name, value in settings.items() if not is_scheduled or name != "global_batch_size"
    }
