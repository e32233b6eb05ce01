"""`python -m twinrun.harness.megatron.bridge`: one rank of a Megatron-Bridge recipe, as a plain command."""

from twinrun.harness.megatron.bridge.rank import main

main()
