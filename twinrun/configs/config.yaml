# A model comes after the groups that it may override.
defaults:
  - twinrun_schema
  - trainer: builtin
  - optimizer: muon
  - data: embedded
  - code: megatron-0.21.0
  - model: tiny
  - arm: gtp64
  - arm@baseline: tp1
  - cluster: local
  - experiment: null
  - _self_
