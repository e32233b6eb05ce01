"""The study's own recipe, shrunken, on real ranks and the stand-ins: it must be `worse` only on 0.19.2."""

import sys
import tempfile

import twinrun

RECIPE = ("model=qkv6528", "arm=gtp64", "optimizer=muon", "shrink=true", "vary=rounding")


def main() -> int:
    worse = []
    for release in ("0.19.2", "0.21.0"):
        with tempfile.TemporaryDirectory() as out:
            result = twinrun.run_experiment(*RECIPE, f"code=megatron-{release}", f"out={out}")
        for comparison in result.comparisons:
            print(
                f"{release}: {comparison.verdict}, {comparison.delta_pct:+.3f} %, "
                f"95 % interval {comparison.ci_pct}",
                flush=True,
            )
            worse += [release] * (comparison.verdict == "worse")
    return int(set(worse) != {"0.19.2"})


if __name__ == "__main__":
    sys.exit(main())
