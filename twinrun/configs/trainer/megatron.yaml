name: megatron
flags:
  save-interval: 500
  log-params-norm: true  # for the guard on the parameter norm
  eval-iters: 0
  eval-interval: 1000000000
forced_flags:
  log-interval: 1  # a longer interval would print means, not steps
forced_cpu_flags:
  use-cpu-initialization: true
  distributed-backend: gloo
  num-workers: 0
  async-save: null
