"""`check` on two of Megatron-Bridge's own recipes, each against one rank, and on a planted fault.

Prints the figures of docs/evidence.md. OLMoE's recipe takes its shape from Hugging Face. So that this runs
offline, a config of that shape, written from transformers' defaults, stands in a scratch cache.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

from twinrun.processes.workers import Workers
from twinrun.report.words import check as words
from twinrun.workflows.check import check
from twinrun.workflows.question import Question

GPT = "trainer.recipe=vanilla_gpt_pretrain_config"
SHAPE = "model.num_layers=2,model.hidden_size=256,model.num_attention_heads=4"
# The experts' gradients are averaged over the ranks once more.
FAULT = """
from megatron.bridge.recipes import olmoe_7b_pretrain_config
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel

finish = DistributedDataParallel.finish_grad_sync


def faulty(model, *arguments, **options):
    finish(model, *arguments, **options)
    for name, weight in model.named_parameters():
        if ".experts." in name:
            weight.main_grad /= parallel_state.get_expert_model_parallel_world_size()


def recipe():
    DistributedDataParallel.finish_grad_sync = faulty
    return olmoe_7b_pretrain_config()
"""


def cases(scratch: Path) -> dict[str, list[str]]:
    return {
        "gpt": [
            GPT,
            f"+args=[{SHAPE},model.tensor_model_parallel_size=2,optimizer.use_distributed_optimizer=false]",
        ],
        "olmoe": ["trainer.recipe=olmoe_7b_pretrain_config"],
        "fault": [f"trainer.recipe={scratch}/faulty.py:recipe"],
    }


def write_olmoe_config(cache: Path) -> None:
    model = cache / "models--allenai--OLMoE-1B-7B-0125"
    config = {"architectures": ["OlmoeForCausalLM"], "model_type": "olmoe", "torch_dtype": "bfloat16"}
    for name, content in {
        "refs/main": "0",
        "snapshots/0/config.json": json.dumps(config | {"intermediate_size": 1024}),
    }.items():
        (model / name).parent.mkdir(parents=True)
        (model / name).write_text(content)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(cases(Path())), default=list(cases(Path())))
    parser.add_argument("overrides", nargs="*", help="such as cluster=slurm")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Workers() as workers, workers.lent():
        scratch = Path(folder)
        (scratch / "faulty.py").write_text(FAULT)
        write_olmoe_config(scratch / "hub")
        os.environ.update(HF_HUB_CACHE=str(scratch / "hub"), HF_HUB_OFFLINE="1")
        shared = ["trainer=bridge", "baseline=single", "steps=30", "stop_early=false", f"out={scratch}/out"]
        for part in arguments.parts:
            began = time.monotonic()
            result = check(Question.of([*shared, *cases(scratch)[part], *arguments.overrides], None))
            print(f"{part}: {words.outcome(result)}, in {time.monotonic() - began:.0f} s")
            for row in words.rows(result)[1:]:
                print(f"  {' | '.join(row)}", flush=True)


if __name__ == "__main__":
    main()
