name: command
overrides: [arm=candidate, baseline=baseline, model=none, optimizer=recipe, code=here]
