# One of three sizes of the tiny model, for `sizes`. A larger one trains longer.
defaults:
  - tiny
  - _self_

flags:
  hidden-size: 64
  ffn-hidden-size: 256
  num-attention-heads: 4
  kv-channels: 16
  seq-length: 16
  train-iters: 100
