# The settings of the study in docs/evidence.md.
name: muon
flags:
  optimizer: muon
  muon-num-ns-steps: 16
  muon-coefficient-type: polar_express
  muon-scale-mode: spectral
  muon-extra-scale-factor: 0.2
  muon-tp-mode: duplicated  # 0.19.2 defaults to blockwise
