name: gtp8
flags:
  tensor-model-parallel-size: null
  tensor-parallel-num-weight-shards: 8
