name: gtp4
flags:
  tensor-parallel-num-weight-shards: 4
