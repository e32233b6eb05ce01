name: gtp64
flags:
  tensor-parallel-num-weight-shards: 64
