"""Writes logs in the frameworks' shapes, and finds the public ones."""

from pathlib import Path

import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

PUBLIC_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
needs_public_data = pytest.mark.skipif(
    not PUBLIC_DATA.is_dir(), reason="the public logs in ../shared/data are absent"
)


MEGATRON_DONE = "[after training is done] datetime: 2026-01-05 11:00:00\n"


def megatron_line(step, loss, *, grad_norm=1.5, scale=1.0, skipped=0, nans=0, batch=8, prefix="", extra=""):
    """`loss=None` leaves the field out, as Megatron does for a NaN."""
    field = "" if loss is None else f" lm loss: {loss:.6E} |"
    return (
        f"{prefix} [2026-01-05 10:00:00.000001] iteration {step:8d}/{1000:8d} |"
        f" consumed samples: {step * batch:12d} | elapsed time per iteration (ms): 250.0 |"
        f" learning rate: 3.000000E-04 | global batch size: {batch:5d} |{field}{extra}"
        f" loss scale: {scale:.1f} | grad norm: {grad_norm:.3f} |"
        f" number of skipped iterations: {skipped:3d} | number of nan iterations: {nans:3d} |\n"
    )


def megatron_arguments(prefix="", **arguments):
    lines = [f"  {name} {'.' * (48 - len(name))} {value}" for name, value in sorted(arguments.items())]
    lines = [f"{'-' * 24} arguments {'-' * 24}", *lines, f"{'-' * 20} end of arguments {'-' * 21}"]
    return "".join(f"{prefix}{line}\n" for line in lines)


def megatron_log(steps, offset=0.0, **arguments):
    lines = "".join(megatron_line(step, falling(step) + offset) for step in steps)
    return (megatron_arguments(**arguments) if arguments else "") + lines


def falling(step):
    return round(2 + 8 / (1 + step / 10), 4)


def titan_line(step, loss, *, grad_norm=0.5, prefix="[rank0]:"):
    return (
        f"{prefix}[titan] 2026-01-05 10:00:00,000 - root - INFO - \x1b[31mstep: {step:2}  "
        f"\x1b[32mloss: {loss:8.5f}  \x1b[38;2;180;60;0mgrad_norm: {grad_norm:7.4f}  "
        "\x1b[36mmemory:  9.10GiB(11.50%)  \x1b[34mtps: 12,345  \x1b[35mmfu: N/A\x1b[39m\n"
    )


def write_events(path, summaries):
    """Write `(step, value or list of values)` pairs with TensorBoard's own record writer."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(wall_time=1.0, file_version="brain.Event:2").SerializeToString())
        for step, values in summaries:
            summary = Summary(value=values if isinstance(values, list) else [values])
            writer.write(Event(wall_time=2.0, step=step, summary=summary).SerializeToString())
    return path


def scalar(tag, value):
    return Summary.Value(tag=tag, simple_value=value)


def write(folder, content, name="train.log"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def warned(run, words):
    return any(words in warning for warning in run.warnings)
