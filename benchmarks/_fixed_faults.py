"""Faults that Megatron-LM has fixed, brought back for `diff` to find."""

# Chosen from the commit messages alone, before any of them was read or tried.
BLIND = {
    "abf04f46e3": "Gradient reduction when expert and dense GTP differ",
    "6183f9dbec": "Gradient counting for Muon with expert biases",
    "e3fe5508c9": "The sequence-level auxiliary loss depends on the batch size",
    "7711346974": "The configured norm epsilon in Mamba layers",
    "60f338a9cd": "A non-contiguous tensor comes back unreduced",
    "947d6ae11b": "Muon's QKV split for gated attention",
    "3548385ac3": "Overlapped reduction with two distributed-optimizer instances",
    "e4b7259801": "Mamba under TP",
    "3b1b9b2671": "Sink attention under TP",
    "9a45638758": "Loading the optimizer's state under PP",
    "0504e973d8": "QK layer scaling under PP",
    "8dd03a39cc": "The expert bias is not kept in fp32",
    "4f8974a400": "The gradient scale when TP and expert TP differ",
    "3bdcbbbe5d": "DDP's scaling factor under CP",
    "abf10f8590": "Clipping with two optimizers",
}
