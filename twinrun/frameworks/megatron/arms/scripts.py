"""Choose the training script of an arm that names none."""

from pathlib import Path

from twinrun.configs.schema import Code
from twinrun.formats.spec import Flags, Source
from twinrun.frameworks.megatron.arms import inputs, parallelism


def of_checkout(checkout: Path, flags: Flags) -> Path:
    """Return the checkout's training script for these flags.

    Megatron-LM trains hybrid models with a script of their own, which has had two names.
    """
    is_hybrid = flags.keys() & {*parallelism.PATTERNS, "is-hybrid-model"}
    names = ["pretrain_hybrid.py", "pretrain_mamba.py"] if is_hybrid else ["pretrain_gpt.py"]
    return next((checkout / name for name in names if (checkout / name).is_file()), checkout / names[0])


def of_checkout_or_ours(code: Path, flags: Flags) -> Source:
    """Return the checkout's training script or, if it has none, twinrun's own."""
    in_checkout = of_checkout(code, flags)
    return inputs.script(str(in_checkout) if in_checkout.is_file() else None, Code())
