"""Small jobs of Hugging Face's Trainer and of Lightning. Words choose a setting, or plant a fault."""

import os

import lightning
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState
from lightning.pytorch.strategies import DDPStrategy
from own_llama import OwnLlama
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainingArguments,
)

VOCABULARY, BATCH, IGNORED = 211, 4, -100


def documents(seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, 24, (40,), generator=generator)
    return [torch.randint(1, VOCABULARY, (length,), generator=generator) for length in lengths.tolist()]


def collator(words):
    def collate(rows):
        labels = [torch.cat([torch.tensor([IGNORED]), row[1:]]) for row in rows]
        if "packed" in words:
            positions = torch.cat([torch.arange(len(row)) for row in rows])
            positions = torch.arange(len(positions)) if "crossing" in words else positions
            return {
                "input_ids": torch.cat(rows)[None],
                "labels": torch.cat(labels)[None],
                "position_ids": positions[None],
            }
        side = "left" if "left" in words else "right"
        tokens = pad_sequence(rows, True, 0, side)
        return {
            "input_ids": tokens,
            "attention_mask": (tokens > 0).long(),
            "labels": pad_sequence(labels, True, IGNORED, side),
        }

    return collate


def model_for(words):
    shared = {"vocab_size": VOCABULARY, "use_cache": False, "bos_token_id": 1, "eos_token_id": 1}
    shared["attn_implementation"] = "eager" if "eager" in words else "sdpa"
    if "gpt2" in words:
        rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.1 * ("dropout" in words))
        config = GPT2Config(
            n_embd=32, n_layer=2, n_head=4, scale_attn_by_inverse_layer_idx=True, **rates, **shared
        )
        model = GPT2LMHeadModel(config)
        if "unscaled" in words:
            model.transformer.h[1].attn.scaling = model.transformer.h[0].attn.scaling
        return model
    sizes = {"hidden_size": 32, "intermediate_size": 80, "num_attention_heads": 4, "num_key_value_heads": 2}
    theta = {"rope_theta": 500.0} if "theta" in words else {}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes, **shared, **theta))
    return OwnLlama(model, words) if "own" in words else model


def with_trainer(model, data, words, options):
    accumulated = BATCH if "accumulated" in words else 1
    arguments = TrainingArguments(
        options.get("out", "out"),
        per_device_train_batch_size=BATCH // accumulated // int(os.environ.get("WORLD_SIZE", 1)),
        gradient_accumulation_steps=accumulated,
        gradient_checkpointing="checkpointed" in words,
        max_steps=6,
        learning_rate=1e-3,
        warmup_steps=1,
        bf16="bf16" in words,
        save_strategy="steps" if "out" in options else "no",
        save_steps=2,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    trainer = Trainer(model, arguments, collator(words), data)
    if "mean-of-means" in words:
        trainer.model_accepts_loss_kwargs = False
    if "forgetful" in words:
        trainer._load_rng_state = lambda _: None
    trainer.train(resume_from_checkpoint=options.get("load"))


class Learner(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


class Bypassing(DDPStrategy):
    def training_step(self, *arguments):
        return self.lightning_module.training_step(*arguments)


def with_lightning(model, data, words):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    strategy = "auto" if ranks == 1 else Bypassing() if "bypassed" in words else DDPStrategy()
    # Lightning takes the mean of the ranks' means, which is right for rows of one length.
    loader = torch.utils.data.DataLoader(
        [row[:4] for row in data], BATCH // ranks, collate_fn=collator(words)
    )
    if ranks > 1:
        sampler = torch.utils.data.DistributedSampler(data, shuffle=False)
        loader = torch.utils.data.DataLoader(
            loader.dataset, BATCH // ranks, sampler=sampler, collate_fn=collator(words)
        )
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(accelerator="cpu", devices=ranks, strategy=strategy, max_steps=4, **quiet)
    trainer.fit(Learner(model), loader)


def train(*words):
    torch.set_num_threads(1)
    options = dict(word.split("=", 1) for word in words if "=" in word)
    if "RANK" in os.environ:
        os.environ |= {"LOCAL_RANK": os.environ["RANK"], "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
        dist.init_process_group("gloo", os.environ["RENDEZVOUS"], rank=int(os.environ["RANK"]), world_size=2)
    transformers.set_seed(seed := int(options.get("seed", 0)))
    model, data = model_for(words), documents(seed)
    if "lightning" in words:
        with_lightning(model, data, words)
    else:
        with_trainer(model, data, words, options)
    # Accelerate keeps its precision and ranks for the whole process, and forks would inherit them.
    AcceleratorState._reset_state(True)
