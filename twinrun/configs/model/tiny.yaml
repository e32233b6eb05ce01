# Small enough for a laptop. Its QKV weight has 1088 rows in the study's 32:1:1 ratio, 17 a shard at GTP64.
ranks: emulated
own_layers: true
flags:
  num-layers: 2
  hidden-size: 64
  ffn-hidden-size: 128
  num-attention-heads: 32
  group-query-attention: true
  num-query-groups: 1
  kv-channels: 32
  disable-bias-linear: true
  attention-dropout: 0.0
  hidden-dropout: 0.0
  position-embedding-type: rope  # learned positions would go to Muon
  untie-embeddings-and-output-weights: true  # GTP cannot tie them
  seq-length: 8
  max-position-embeddings: 1024
  global-batch-size: 64  # one sequence for each of 64 ranks
  train-iters: 100
  lr: 1.0e-2
  min-lr: 0.0
  lr-decay-style: linear
  lr-warmup-fraction: 0.1
  weight-decay: 0.1
  clip-grad: 1.0
flags_by_optimizer:
  adam:
    lr: 3.0e-3
