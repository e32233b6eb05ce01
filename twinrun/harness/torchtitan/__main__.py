"""`python -m twinrun.harness.torchtitan --device cpu -- --module llama3 ...`: one rank of torchtitan."""

from twinrun.harness.torchtitan.rank import main

main()
