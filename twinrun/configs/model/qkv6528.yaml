# @package _global_
# The shape of the study in docs/evidence.md, whose QKV weight is 6528 x 2688. It needs 256 GPUs.
# "study" marks a value that the study gives, or that its QKV shape implies. Every other value is our choice.
defaults:
  - override /trainer: megatron
  - _self_

world_size: 256  # study
device: cuda  # study
model:
  flags:
    hidden-size: 2688  # study
    num-attention-heads: 64  # our choice: with 96 channels, the study's 6144 rows of q
    kv-channels: 96  # our choice
    group-query-attention: true  # study
    num-query-groups: 2  # our choice: with 96 channels, the study's 192 rows each of k and v
    num-layers: 24  # our choice; the study's model also had experts, which are left out
    ffn-hidden-size: 10752  # our choice
    normalization: RMSNorm  # our choice
    position-embedding-type: rope  # our choice
    disable-bias-linear: true  # our choice
    untie-embeddings-and-output-weights: true  # our choice; GTP cannot tie them
    attention-dropout: 0.0  # our choice
    hidden-dropout: 0.0  # our choice
    bf16: true  # our choice
    seq-length: 4096  # our choice
    max-position-embeddings: 4096  # our choice
    micro-batch-size: 1  # our choice
    global-batch-size: 768  # our choice
    train-iters: 5341  # our choice: at this batch, the study's 16.8B tokens
    lr: 1.0e-3  # our choice
    min-lr: 1.0e-5  # our choice
    lr-decay-style: cosine  # our choice
    lr-warmup-fraction: 0.05  # our choice
    weight-decay: 0.1  # our choice
    clip-grad: 1.0  # our choice
    # Mock data, so that a dry run needs no files. For a real run, give +flags.data-path and a tokenizer.
    mock-data: true  # our choice
    tokenizer-type: NullTokenizer  # our choice
    vocab-size: 131072  # our choice
