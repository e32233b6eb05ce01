"""One `check` for each of four changes to a Trainer script, and one `bisect` over 50 of its commits.

Prints the figures of docs/evidence.md. The fourth change installs transformers 4.45.2 into a scratch folder.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from histories import History

COMMAND = (
    f"{sys.executable} train.py --output_dir {{out}} --max_steps {{steps}} --seed {{seed}} --use_cpu "
    "--learning_rate 3e-3 --logging_steps 5 --save_steps 20 --report_to none --per_device_train_batch_size 8"
)
ACCUMULATING = "[--per_device_train_batch_size,2,--gradient_accumulation_steps,4]"
OLD = ("transformers==4.45.2", "tokenizers==0.20.3", "huggingface_hub==0.34.4", "accelerate==1.8.1")
COMMITS, GUILTY = 50, 31


def twinrun(label: str, folder: Path, *words: str) -> dict:
    began, before = time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    shared = ["trainer=command", f"trainer.command={COMMAND}", "steps=40", f"out={folder}-{label}", "--json"]
    command = [sys.executable, "-m", "twinrun", *words, *shared]
    ran = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=3600)
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    print(
        f"{label}: status {ran.returncode}, {time.monotonic() - began:.0f} s, {cpu:.0f} s of CPU", flush=True
    )
    if ran.returncode > 1:
        print(ran.stderr)
    return json.loads(ran.stdout or "{}")


def changes(scratch: Path) -> dict[str, list[str]]:
    return {
        "accumulation": [f"+arm.args={ACCUMULATING}"],
        "ranks": ["arm.world_size=2", "+arm.args=[--per_device_train_batch_size,4,--ddp_backend,gloo]"],
        "resume": ["arm.resume_at=20", "+arm.resume_args=[--resume_from_checkpoint,{out}/checkpoint-{step}]"],
        "release": [f"+args={ACCUMULATING}", f"+arm.env.PYTHONPATH={scratch / 'old'}"],
    }


def bisect(folder: Path) -> None:
    history = History(folder)
    commits = [history.commit("Start")]
    for number in range(1, COMMITS + 1):
        # Every commit changes the script, so that no recording of one serves another.
        edit = (
            ("rms_norm_eps=1e-6", "rms_norm_eps=1e-4")
            if number == GUILTY
            else ("\ntrainer =", f"\n# {number}\ntrainer =")
        )
        commits.append(history.commit(f"Commit {number}", "train.py", *edit))
    found = twinrun("bisect", folder, "bisect", "--good", commits[0], "--bad", commits[-1])
    is_right = found["first_bad"] == commits[GUILTY]
    print(f"  right: {is_right}, {len(found['trials'])} trials by the {found['decided_by']}")


def main() -> None:
    parts = [*changes(Path()), "bisect"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--keep", type=Path, help="work in this folder, and leave it")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = arguments.keep or Path(temporary)
        os.environ["TWINRUN_CACHE"] = str(scratch / "cache")
        for part in arguments.parts:
            (folder := scratch / part / "project").mkdir(parents=True, exist_ok=True)
            shutil.copy(Path(__file__).with_name("_trainer_script.py"), folder / "train.py")
            if part == "bisect":
                bisect(folder)
                continue
            if part == "release" and not (scratch / "old").exists():
                pip = [
                    sys.executable,
                    "-m",
                    "pip",
                    "install",
                    "--quiet",
                    "--no-deps",
                    "--target",
                    scratch / "old",
                ]
                subprocess.run([*pip, *OLD], check=True, timeout=600)
            result = twinrun(part, folder, "check", *changes(scratch)[part])
            for check in result.get("checks", [])[1:]:
                print(f"  {check['name']}: {check['outcome']}. {check['reason']}")
            packages = (result.get("diff") or {}).get("packages")
            print(f"  passed as: {result.get('passed_as')}; packages: {packages}")


if __name__ == "__main__":
    main()
