name: gtp8
flags:
  tensor-parallel-num-weight-shards: 8
