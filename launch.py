"""The same as `twinrun launch`, for a checkout."""

import sys

from twinrun.cli import main

if __name__ == "__main__":
    sys.exit(main(["launch", *sys.argv[1:]]))
