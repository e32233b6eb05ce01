defaults:
  - /own_layers@flags
  - _self_

name: builtin
flags:
  save-interval: 25
  # Text is read as bytes. The vocabulary is not padded, since padding would tie its size to the layout.
  tokenizer-type: NullTokenizer
  vocab-size: 256
  make-vocab-size-divisible-by: 1
  # Each weight is drawn whole and then cut, so one seed gives one init under TP and GTP.
  use-cpu-initialization: true
  # A NaN is a result: it is recorded, not retried or raised.
  rerun-mode: disabled
  no-check-for-nan-in-loss-and-grad: true
  no-one-logger: true
