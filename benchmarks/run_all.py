"""Run every benchmark, or those named, one after another. Each prints its figures beside its peer's."""

import subprocess
import sys
from pathlib import Path

SECONDS = 3600


def main() -> int:
    here = Path(__file__)
    scripts = {script.stem: script for script in sorted(here.parent.glob("[!_]*.py")) if script != here}
    if unknown := set(sys.argv[1:]) - scripts.keys():
        sys.exit(f"No such benchmark: {', '.join(sorted(unknown))}. There are: {', '.join(scripts)}")
    failed = []
    for name in sys.argv[1:] or scripts:
        print(f"\n== {name}", flush=True)
        if subprocess.run([sys.executable, scripts[name]], timeout=SECONDS, check=False).returncode:
            failed.append(name)
    if failed:
        print(f"\nFailed: {', '.join(failed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
