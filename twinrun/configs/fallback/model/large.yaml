# One of three sizes of the tiny model, for `sizes`. A larger one trains longer.
defaults:
  - tiny
  - _self_

flags:
  hidden-size: 96
  ffn-hidden-size: 384
  num-attention-heads: 6
  kv-channels: 16
  seq-length: 16
  train-iters: 200
