name: bridge
overrides: [arm=candidate, baseline=baseline, model=none, optimizer=recipe]
