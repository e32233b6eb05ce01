"""What Megatron prints and twinrun reads: iteration lines, evaluations, memory and the argument dump."""

import math
import re
from dataclasses import dataclass

LOSS = "lm loss"
ITERATION = re.compile(r"iteration(?<!\d, iteration) +(\d{1,15})/ *\d+ \|")
"""Where an iteration line begins, after any logger's prefix. NeMo's `epoch 0, iteration 5/9 |` is none."""
NAN_ABORT = re.compile(r"found (?:NaN|Inf) in local (?:forward loss|grad norm)")
"""What Megatron's own check prints before it ends the run. That step gets no iteration line."""

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf)(?![\w.])", re.IGNORECASE)
# The closing evaluations say `on validation set` after the step, and use other batches than the curve.
_EVALUATION = re.compile(r"validation loss at iteration (\d{1,15}) \| lm loss value: (\S+) \|")
_MEMORY = re.compile(r" memory \(MB\) \|[^|]*\| max allocated: (\d+\.?\d*) ")
_FIELDS_AFTER_LOSS = ("loss scale", "grad norm", "number of skipped iterations")
_DOTS_END_AT = 48
_DOTTED_ARGUMENT = re.compile(r"(?<!\S)([A-Za-z_]\w*+) (\.++)(?: (.*)|$)")
_LONG_ARGUMENT = re.compile(rf"(?<= )([A-Za-z_]\w{{{_DOTS_END_AT - 1},}}+)  (.*)")


@dataclass(frozen=True)
class Iteration:
    """One iteration line."""

    step: int
    fields: dict[str, float]
    """Its numbers, under Megatron's names."""

    @property
    def skipped(self) -> float:
        return self.fields.get("number of skipped iterations", 0)

    @property
    def cut_off(self) -> bool:
        """Whether the line ends before the place of its loss."""
        return not any(name in self.fields for name in (LOSS, *_FIELDS_AFTER_LOSS))

    def loss(self, name: str = LOSS, interval: int = 1) -> float | None:
        """Return the mean over the `interval` steps that the line covers; None where it has no real loss.

        Megatron hides a NaN: it leaves the field out, and counts it only if it also skipped the step.
        """
        value = self.fields.get(name)
        if self.fields.get("number of nan iterations", 0) > 0:
            return math.nan
        if not value and (self.skipped >= interval or (self.skipped and value == 0)):
            return None
        if value is None:
            return None if self.cut_off else math.nan
        # With loss scaling an overflow is routine; without it, the NaN is now in the weights.
        unscaled = not self.skipped and self.fields.get("loss scale", 1) == 1
        return math.nan if unscaled and not math.isfinite(self.fields.get("grad norm", 0)) else value

    def metrics(self) -> dict[str, float]:
        """Return the line as a run folder's row, with only what it gives: a skipped step has no `loss`."""
        milliseconds = self.fields.get("elapsed time per iteration (ms)")
        row = {
            "step": self.step,
            "loss": self.loss(),
            "samples": self.fields.get("consumed samples"),
            "tokens": self.fields.get("consumed tokens"),
            "grad_norm": self.fields.get("grad norm"),
            "param_norm": self.fields.get("params norm"),
            "learning_rate": self.fields.get("learning rate"),
            "step_seconds": self.fields.get("elapsed time per iteration (s)")
            if milliseconds is None
            else milliseconds / 1000,
        }
        return {name: value for name, value in row.items() if value is not None}


def strip_colours(text: str) -> str:
    return _COLOUR.sub("", text) if "\x1b" in text else text


def field_name(printed: str) -> str:
    """Return a field's usual name. Megatron-DeepSpeed spells the loss with a hyphen."""
    return LOSS if printed == "lm-loss" else printed


def parse_iteration(line: str) -> Iteration | None:
    """Read one line of standard output; None if it is no iteration line."""
    line = strip_colours(line)
    start = ITERATION.search(line)
    if start is None:
        return None
    fields: dict[str, float] = {}
    following = ITERATION.search(line, start.end())
    # Only a field that its bar closes is whole.
    for text in line[start.end() : following.start() if following else None].split("|")[:-1]:
        name, _, value = text.rpartition(":")
        # `N/M (x%)` and a fork's `now/mean` pairs begin with the number that is meant.
        if name and (number := _NUMBER.match(value.strip()[:64])):
            fields.setdefault(field_name(name.strip()), float(number[0]))
    return Iteration(int(start[1]), fields)


def parse_evaluation(line: str) -> dict[str, float] | None:
    """Parse a line with a validation loss into a run folder's row. None for any other line."""
    found = _EVALUATION.search(line)
    is_number = found and _NUMBER.fullmatch(found[2])
    return {"step": int(found[1]), "validation_loss": float(found[2])} if found and is_number else None


def parse_peak_memory(line: str) -> float:
    """Parse one rank's peak memory, in MB. 0 for any other line."""
    return float(found[1]) if (found := _MEMORY.search(line)) else 0.0


def parse_arguments(text: str) -> dict[str, str]:
    """Read the argument dump in `text`, as printed: secrets included. Of several dumps the last wins."""
    arguments: dict[str, str] = {}
    inside = False
    for line in strip_colours(text).split("\n"):
        if "arguments --" in line:
            inside = "end of" not in line
        elif " ." in line and (found := _DOTTED_ARGUMENT.search(line)):
            # The padding tells an argument from other dotted lines, also where a logger lost the title.
            width = len(found[1]) + len(found[2])
            if width == _DOTS_END_AT or (inside and len(found[2]) > 3):
                arguments[found[1]] = (found[3] or "").strip()
        elif inside and (found := _LONG_ARGUMENT.search(line)):
            arguments[found[1]] = found[2].strip()
    return arguments
