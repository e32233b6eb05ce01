# One of three sizes of the tiny model, for `sizes`. A larger one trains longer.
defaults:
  - tiny
  - _self_

flags:
  hidden-size: 32
  ffn-hidden-size: 128
  num-attention-heads: 2
  kv-channels: 16
  seq-length: 16
  train-iters: 50
