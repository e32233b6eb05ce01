name: tp1
flags:
  tensor-model-parallel-size: null
  tensor-parallel-num-weight-shards: null
