name: gtp2
flags:
  tensor-parallel-num-weight-shards: 2
