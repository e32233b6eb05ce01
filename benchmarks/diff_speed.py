"""Wall time and peak memory of a diff on two ranks, beside one import of Megatron."""

from _measure import observe

DIFF = ["-m", "twinrun", "diff", "arm=tp2"]
# Each command's words, and the exit status that it must have.
COMMANDS = {
    "TP2 under Adam, no findings": ([*DIFF, "optimizer=adam"], 0),
    "TP2 under Muon, a finding": ([*DIFF, "optimizer=muon"], 1),
    "  peer: import megatron.core": (["-c", "import megatron.core"], 0),
}


def main() -> None:
    print(f"{'command':<30}{'wall s':>8}{'peak MB':>9}")
    for label, (arguments, status) in COMMANDS.items():
        if (ran := observe(arguments)).status != status:
            raise SystemExit(f"{label} ended with status {ran.status}: {ran.errors}")
        print(f"{label:<30}{ran.seconds:8.1f}{ran.megabytes:9.0f}", flush=True)


if __name__ == "__main__":
    main()
