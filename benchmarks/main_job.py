"""Wall time and peak memory of the main job and of its repeat, beside one import of Megatron."""

import tempfile

from _measure import measure

IMPORT_MEGATRON = "import megatron.core"


def main() -> None:
    with tempfile.TemporaryDirectory() as out:
        job = ["-m", "twinrun", "launch", "arm=gtp64", "optimizer=muon", f"out={out}"]
        commands = {
            "main job, 6 runs": job,
            "the same again": job,
            f"  peer: {IMPORT_MEGATRON}": ["-c", IMPORT_MEGATRON],
        }
        measured = {label: measure(arguments) for label, arguments in commands.items()}
    *_, (peer_seconds, _) = measured.values()
    print(f"{'command':<30}{'wall s':>8}{'peak MB':>9}{'x the peer':>12}")
    for label, (seconds, megabytes) in measured.items():
        print(f"{label:<30}{seconds:8.1f}{megabytes:9.0f}{seconds / peer_seconds:12.1f}")


if __name__ == "__main__":
    main()
