# Muon against Adam, each at its own best learning rate, at three sizes of the tiny model.
name: muon_vs_adam
overrides:
  - ablation=true
  - baseline.optimizer=adam
  - arm.optimizer=muon
  - sizes=[small,medium,large]
  - +tune.lr=[4e-3,8e-3,1.6e-2]
