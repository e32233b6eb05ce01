name: tp2
flags:
  tensor-model-parallel-size: 2
