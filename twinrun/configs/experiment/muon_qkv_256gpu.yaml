# The study in docs/evidence.md at its own scale. The window is the study's; the two releases, which stand for
# its code before and after the fix, and the number of replicates are our choice.
name: muon_qkv_256gpu
overrides: [model=qkv6528, "window=4B:16.8B"]
comparisons:
  before: [arm=gtp64, optimizer=muon, code=megatron-0.19.2]
  after: [arm=gtp64, optimizer=muon, code=megatron-0.21.0]
  no_split_control: [arm=gtp64, optimizer=muon, code=megatron-0.19.2, +flags.muon-no-split-qkv=true]
  adam_control: [arm=gtp64, optimizer=adam, code=megatron-0.19.2]
  no_split_cost:
    [arm=tp1, arm.name=tp1-no-split, +arm.flags.muon-no-split-qkv=true, optimizer=muon, code=megatron-0.19.2]
