"""A `--module` for torchtitan: its debug model with one layer and a short batch, and ways to spoil it."""

import os
import time
import types
from dataclasses import dataclass, fields

from torchtitan import trainer
from torchtitan.models.llama3.config_registry import llama3_debugmodel
from torchtitan.trainer import Trainer


def tiny():
    if os.environ.get("WORLD_SIZE") == "1":
        # At its end torchtitan sleeps for 2 s, for the sake of other ranks.
        trainer.time = types.SimpleNamespace(perf_counter=time.perf_counter, sleep=lambda _: None)
    config = llama3_debugmodel()
    del config.model_spec.model.layers[1:]
    config.training.seq_len, config.training.local_batch_size, config.training.steps = 16, 2, 12
    config.training.mixed_precision_param = "float32"
    config.checkpoint.interval = 4
    config.loss.num_chunks = 1
    config.activation_checkpoint = None
    config.debug.enable_structured_logging = False
    return config


def sharded():
    config = tiny()
    config.parallelism.tensor_parallel_degree = 2
    config.parallelism.data_parallel_shard_degree = 3
    return config


def other_init():
    config = tiny()
    config.model_spec.model.norm.param_init = config.model_spec.model.tok_embeddings.param_init
    return config


class Troubled(Trainer):
    """At step 6 of a first attempt, it does what `--trouble` says."""

    @dataclass(kw_only=True, slots=True)
    class Config(Trainer.Config):
        trouble: str = "none"

    def train(self):
        if self.config.trouble != "silent":
            super().train()

    def train_step(self, data_iterator):
        self.first_step = getattr(self, "first_step", self.step)
        trouble = self.config.trouble if (self.first_step, self.step) == (1, 6) else None
        if trouble == "crash":
            raise RuntimeError("the planted crash")
        if trouble == "hang":
            time.sleep(600)
        if trouble == "nan":
            next(self.model_parts[0].parameters()).data.fill_(float("nan"))
        super().train_step(data_iterator)


def troubled():
    config = tiny()
    return Troubled.Config(**{field.name: getattr(config, field.name) for field in fields(config)})
