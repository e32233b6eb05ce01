"""An ordinary script for Hugging Face's Trainer: a small Llama on lines of text, padded for each batch."""

from pydoc_data.topics import topics

import torch
import transformers

(arguments,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()
transformers.set_seed(arguments.seed)
lines = [line.strip().encode()[:48] for text in topics.values() for line in text.splitlines()]
examples = [{"input_ids": list(line)} for line in lines if len(line) > 3]


def collate(batch: list[dict]) -> dict[str, torch.Tensor]:
    rows = [torch.tensor(example["input_ids"]) for example in batch]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {
        "input_ids": tokens,
        "attention_mask": tokens.ne(0).long(),
        "labels": tokens.masked_fill(tokens == 0, -100),
    }


config = transformers.LlamaConfig(
    vocab_size=256,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    rms_norm_eps=1e-6,
)
model = transformers.LlamaForCausalLM(config)
# Releases of transformers draw their initial weights in other orders.
torch.manual_seed(arguments.seed)
for _, weight in sorted(model.named_parameters()):
    if weight.ndim > 1:
        torch.nn.init.normal_(weight, std=0.02)
trainer = transformers.Trainer(model, arguments, data_collator=collate, train_dataset=examples)
trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
trainer.save_state()
