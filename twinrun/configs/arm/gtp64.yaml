name: gtp64
flags:
  tensor-model-parallel-size: null
  tensor-parallel-num-weight-shards: 64
