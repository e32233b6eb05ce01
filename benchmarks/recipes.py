"""`init`, `audit` and `diff` on the recipes of the Megatron-LM checkout that MEGATRON_LM names.

`audit` takes them all, on shared workers. `diff` takes a seeded sample, each as a command of its own.
With an argument, `audit` or `diff`, it runs that part alone.
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

from _measure import observe
from _recipes import checkout, overrides_after_init, recipes

from twinrun.errors import TwinrunError
from twinrun.processes.workers import Workers
from twinrun.workflows.audit import audit

SAMPLE, SEED = 30, 0
MOST_SECONDS, MOST_MEGABYTES = 120, 4000
LONGEST_REASON = 240


def audit_all(megatron: Path, configs: Path) -> None:
    started, answered, chosen = time.perf_counter(), 0, recipes(megatron)
    with Workers() as workers:
        for name, file in chosen.items():
            try:
                overrides = overrides_after_init(name, file, configs, megatron)
                findings = audit(*overrides, config_dir=configs, workers=workers).findings
            except TwinrunError as error:
                print(f"{name}: no answer: {str(error)[:LONGEST_REASON]}", flush=True)
                continue
            answered += 1
            for finding in findings:
                rules = f"{finding.rule} is {finding.candidate}, and {finding.baseline} on one rank"
                print(f"{name}: {finding.parameter}: {rules}", flush=True)
    print(f"audit answered on {answered} of {len(chosen)} recipes, in {time.perf_counter() - started:.0f} s")


def diff_a_sample(megatron: Path, configs: Path) -> None:
    answers = []
    for name, file in sorted(random.Random(SEED).sample(list(recipes(megatron).items()), SAMPLE)):
        overrides = overrides_after_init(name, file, configs, megatron)
        ran = observe(["-m", "twinrun", "diff", "--json", "--config-dir", str(configs), *overrides])
        outcome = f"no answer: {ran.errors.strip()[-LONGEST_REASON:]}"
        if ran.status in (0, 1):
            answers.append(ran)
            result = json.loads(ran.output)
            named = ", ".join(dict.fromkeys(finding["parameter"] for finding in result["findings"]))
            blind = sum("too far apart" in gap for gap in result["not_checked"])
            outcome = (
                f"{result['stage']}: {named}" if named else "no findings" + ", with blind spots" * bool(blind)
            )
        print(f"{name}: {ran.seconds:.0f} s, {ran.megabytes:.0f} MB: {outcome}", flush=True)
    within = sum(answer.seconds <= MOST_SECONDS and answer.megabytes <= MOST_MEGABYTES for answer in answers)
    print(
        f"diff answered on {len(answers)} of {SAMPLE} recipes, {within} of them within {MOST_SECONDS} s and "
        f"{MOST_MEGABYTES} MB"
    )


if __name__ == "__main__":
    for part in sys.argv[1:] or ("audit", "diff"):
        with tempfile.TemporaryDirectory() as folder:
            {"audit": audit_all, "diff": diff_a_sample}[part](checkout(), Path(folder))
