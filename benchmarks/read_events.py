"""Reads one metric of ten from 300,000 events, beside TensorBoard's EventAccumulator."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from twinrun.analysis.readers import read

STEPS = 30_000
# twinrun also decodes the grad norm and the step time, which every comparison uses.
TAGS = (
    *("lm loss", "grad-norm", "iteration-time", "learning-rate", "batch-size"),
    *("loss-scale", "num-zeros", "throughput", "world-size", "mem-allocated-bytes"),
)


def write_events(path: Path) -> None:
    with path.open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(wall_time=1.0, file_version="brain.Event:2").SerializeToString())
        for step in range(1, STEPS + 1):
            for index, tag in enumerate(TAGS):
                summary = Summary(value=[Summary.Value(tag=tag, simple_value=2 + index + 1 / step)])
                writer.write(Event(wall_time=1.0 + step, step=step, summary=summary).SerializeToString())


def with_twinrun(path: Path) -> list[float]:
    return list(read(path, "lm loss")[0].values)


def with_accumulator(path: Path) -> list[float]:
    accumulator = EventAccumulator(str(path), size_guidance={"scalars": 0})
    return [event.value for event in accumulator.Reload().Scalars("lm loss")]


def best_of_three(reader: Callable[[Path], list[float]], path: Path) -> tuple[float, float, list[float]]:
    timings = []
    for _ in range(3):
        wall, cpu = time.perf_counter(), time.process_time()
        values = reader(path)
        timings.append((time.process_time() - cpu, time.perf_counter() - wall))
    return *min(timings), values


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "events.out.tfevents.1"
        write_events(path)
        our_cpu, our_wall, ours = best_of_three(with_twinrun, path)
        their_cpu, their_wall, theirs = best_of_three(with_accumulator, path)
    assert ours == theirs and len(ours) == STEPS
    print(f"{'reader':<18}{'wall s':>8}{'CPU s':>8}")
    print(f"{'twinrun':<18}{our_wall:8.2f}{our_cpu:8.2f}")
    print(f"{'EventAccumulator':<18}{their_wall:8.2f}{their_cpu:8.2f}")
    print(f"{'speed-up':<18}{their_wall / our_wall:7.1f}x{their_cpu / our_cpu:7.1f}x")


if __name__ == "__main__":
    main()
