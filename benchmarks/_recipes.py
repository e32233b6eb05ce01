"""Megatron-LM's own pre-training recipes, from a checkout of it."""

import os
import re
import sys
from pathlib import Path

from twinrun.workflows.init import init

_FAMILIES = ("gpt", "moe", "mixtral", "hybrid", "nemotron")


def checkout() -> Path:
    """Ends the benchmark, as skipped, where there is none."""
    if "MEGATRON_LM" not in os.environ:
        print("Skipped: set MEGATRON_LM to a checkout of Megatron-LM.")
        sys.exit(0)
    return Path(os.environ["MEGATRON_LM"]).resolve()


def recipes(checkout: Path) -> dict[str, Path]:
    """Each recipe's file under its name, without those for inference and reinforcement learning."""
    cases = checkout / "tests/functional_tests/test_cases"
    files = sorted(file for family in _FAMILIES for file in (cases / family).rglob("model_config.yaml"))
    named = {str(file.parent.relative_to(cases)): file for file in files}
    return {name: file for name, file in named.items() if not re.search("inference|grpo", name)}


def overrides_after_init(name: str, file: Path, configs: Path, checkout: Path) -> list[str]:
    """Run `init` into `configs`. The overrides compare the recipe with itself on one rank."""
    model = re.sub(r"\W", "_", name)
    init(model, configs, file=file)
    return [f"model={model}", "arm=recipe", "baseline=single", f"code.path={checkout}"]
