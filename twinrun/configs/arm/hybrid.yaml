# The recipe's GPTModel as a HybridModel. Compare it with baseline=recipe, under trainer=megatron.
name: hybrid
hybrid: true
