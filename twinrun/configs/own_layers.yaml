# Megatron's own layers, which need neither Transformer Engine nor Apex.
transformer-impl: local
no-gradient-accumulation-fusion: true
no-persist-layer-norm: true
no-masked-softmax-fusion: true
no-rope-fusion: true
no-bias-gelu-fusion: true
no-bias-swiglu-fusion: true
no-bias-dropout-fusion: true
