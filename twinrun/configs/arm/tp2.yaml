name: tp2
flags:
  tensor-model-parallel-size: 2
  tensor-parallel-num-weight-shards: null
