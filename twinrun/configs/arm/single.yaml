# The recipe on one rank, with no parallelism of any kind.
name: single
parallel: false
