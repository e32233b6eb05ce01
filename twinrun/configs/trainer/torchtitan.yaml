name: torchtitan
overrides: [arm=candidate, baseline=baseline, model=none, optimizer=recipe, code=installed]
module: llama3
config: llama3_debugmodel
