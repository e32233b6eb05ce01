# The study in docs/evidence.md: a fault, its fix, and the controls that show its mechanism.
name: muon_qkv
comparisons:
  before: [arm=gtp64, optimizer=muon, code=megatron-0.19.2]
  after: [arm=gtp64, optimizer=muon, code=megatron-0.21.0]
  no_split_control: [arm=gtp64, optimizer=muon, code=megatron-0.19.2, +flags.muon-no-split-qkv=true]
  # Under Adam, emulation runs almost none of a layout's code, so this control could not fail there.
  adam_control: [arm=gtp2, optimizer=adam, code=megatron-0.19.2, ranks=real]
  no_split_cost:
    [arm=tp1, arm.name=tp1-no-split, +arm.flags.muon-no-split-qkv=true, optimizer=muon, code=megatron-0.19.2]
