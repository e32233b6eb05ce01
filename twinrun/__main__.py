import sys

from twinrun.cli import main

sys.exit(main())
