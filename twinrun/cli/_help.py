"""What `twinrun --help` and each command's own help say. tests/test_docs.py runs every example."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CommandHelp:
    summary: str
    megatron: str
    """An example for Megatron, without the leading `twinrun`."""
    other: str | None
    """An example for any other trainer, or None if the command is only for Megatron."""


_OWN = "trainer=command trainer.command='python train.py --seed {seed} --max-steps {steps}' steps=100"

QUESTIONS = {
    "I have logs. Did the loss move?": "compare -a old.log -b new.log",
    "My change should do nothing. Does it?": "check ...",
    "Which tensor or commit did it?": "diff ...  or  twinrun bisect ...",
    "Did my idea help?": "launch ...",
}

GROUPS: dict[str, dict[str, CommandHelp]] = {
    "Logs that you have": {
        "compare": CommandHelp(
            "give the verdict on runs that you already have",
            "compare -a old/slurm-*.out -b new/slurm-*.out --stitch",
            "compare -a old.log -b new.log",
        ),
        "read": CommandHelp(
            "show what twinrun understands of a log",
            'read old.log --metric "grad norm"',
            r"read old.log --pattern 'iteration +(?P<step>\d+)/.* loss: (?P<loss>\S+)'",
        ),
        "track": CommandHelp(
            "add a night's run to a history, and alarm on a jump or a drift",
            "track nightly old/slurm-*.out --stitch",
            "track history new.log",
        ),
    },
    "Train both versions": {
        "check": CommandHelp(
            "pass or fail a change that should do nothing, as cheaply as possible",
            "check arm=gtp64 optimizer=muon",
            f"check {_OWN} '+arm.args=[--accumulate,4]'",
        ),
        "launch": CommandHelp(
            "train a change and its baseline, and give the verdict",
            "launch arm=tp1 +arm.flags.muon-momentum=0.8",
            f"launch {_OWN} '+arm.args=[--lr,0.01]'",
        ),
        "init": CommandHelp(
            "turn a Megatron command, job script or log into a config",
            "init --name mine --out recipes -- torchrun pretrain_gpt.py ...",
            None,
        ),
        "status": CommandHelp(
            "show how far an experiment's runs have come, and their cost",
            "status outputs/experiments/gtp64-muon-*",
            "status",
        ),
        "cancel": CommandHelp(
            "end an experiment's SLURM jobs", "cancel outputs/experiments/gtp64-muon-*", "cancel"
        ),
    },
    "Find the cause": {
        "record": CommandHelp(
            "run any PyTorch job unchanged, and keep sketches of its tensors",
            "record --out before -- torchrun pretrain_gpt.py ...",
            "record --out before -- python train.py",
        ),
        "diff": CommandHelp(
            "name the first tensors in which two versions differ",
            "diff arm=tp2 optimizer=muon",
            "diff --records before after",
        ),
        "audit": CommandHelp(
            "find changed update rules, or faults that one recorded job shows",
            "audit arm=gtp64 optimizer=muon code=megatron-0.19.2",
            "audit --records before",
        ),
        "bisect": CommandHelp(
            "find the commit, or the settings, that made a difference",
            "bisect --good main~200 --bad main code.path=~/Megatron-LM arm=gtp64 optimizer=muon",
            f"bisect --good main~50 --bad main {_OWN}",
        ),
    },
    "Less often": {
        "floor": CommandHelp(
            "store the run-to-run noise of reruns, for later comparisons",
            "floor rerun*.log --out floor.json",
            "floor rerun*.log --varied seed --out floor.json",
        ),
        "plan": CommandHelp(
            "count the runs needed to find an effect or to show a margin",
            "plan --sd 0.05 --effect 0.17 --gpu-hours 1024",
            "plan --floor floor.json --margin 0.1",
        ),
        "calibrate": CommandHelp(
            "measure false alarms and power on your own reruns",
            "calibrate rerun*.log",
            "calibrate rerun*.log --effect 0.2",
        ),
        "report": CommandHelp(
            "draw an experiment's reports again", "report outputs/experiments/gtp64-muon-*", "report"
        ),
        "sync": CommandHelp(
            "send a finished experiment to W&B",
            "sync outputs/experiments/gtp64-muon-* --project pretraining",
            "sync --offline",
        ),
        "newton-schulz": CommandHelp(
            "measure what Muon does to a fused weight, and to rounding",
            "newton-schulz --rows 64 8 8 --columns 32",
            None,
        ),
    },
}
COMMANDS = {name: command for group in GROUPS.values() for name, command in group.items()}


def overview() -> str:
    """Return the user's four questions with their commands, and then all commands in groups."""
    question_width, name_width = (2 + max(map(len, column)) for column in (QUESTIONS, COMMANDS))
    lines = [f"{question:{question_width}}twinrun {command}" for question, command in QUESTIONS.items()]
    for title, group in GROUPS.items():
        lines += ["", f"{title}:"]
        lines += [f"  {name:{name_width}}{command.summary}" for name, command in group.items()]
    return "\n".join([*lines, "", "twinrun COMMAND --help shows its flags, with examples."])


def description(name: str) -> str:
    """Return a command's summary and examples, which stand above its flags."""
    command = COMMANDS[name]
    lines = [f"{command.summary[0].upper()}{command.summary[1:]}.", ""]
    lines += ["With Megatron:", f"  twinrun {command.megatron}"]
    if command.other:
        lines += ["With any other trainer:", f"  twinrun {command.other}"]
    return "\n".join(lines)
