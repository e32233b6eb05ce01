"""The built-in trainer's loop: one rank of one attempt at one run."""

import contextlib
import math
import os
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from twinrun.formats.spec import Flags, RunSpec, digest_of
from twinrun.formats.store import RunFolder
from twinrun.harness.data import Text, rows_hash
from twinrun.harness.megatron import weights
from twinrun.harness.megatron.ranks import build_trainer
from twinrun.harness.megatron.trainer import RankTrainer

_EVALUATIONS = 5


def train(spec: dict[str, Any], rendezvous: str, folder: str, attempt: int, more_flags: Flags) -> None:
    """Train from the last checkpoint to the next stop, or until time is up. The caller holds its claim."""
    run, store, started = RunSpec.from_json(spec), RunFolder(Path(folder)), time.monotonic()
    is_writer = os.environ.get("RANK", "0") == "0"
    storage: Flags = {"save": str(store.checkpoints), "load": str(store.checkpoints)}
    trainer = build_trainer(run, rendezvous, {**storage, **more_flags})
    text, held_out = _texts(run)
    # Tuning runs differ in nothing but their values, not even in their rounding.
    order = 0 if run.is_tuning_run else int(run.id.rpartition("-")[2], 16)
    if trainer.steps_done == 0:
        init = weights.fingerprint(trainer.model, rounded=run.rounded_fingerprint)
        if is_writer:
            store.update(fingerprints={"init": init})

    with store.recorder(attempt) if is_writer else contextlib.nullcontext(lambda _: None) as record:
        while trainer.steps_done < run.last_step:
            row = train_one_step(trainer, text, order=order, in_turn=held_out is not None)
            if held_out is not None and _is_evaluated(trainer.steps_done, run.last_step):
                row["validation_loss"] = trainer.evaluate(held_out)
            record(row)
            if not math.isfinite(row["loss"]):
                if is_writer:
                    store.update(state="diverged")
                dist.barrier()
                return
            is_last = trainer.steps_done == run.last_step
            must_stop = not is_last and (
                trainer.steps_done == run.pause_at
                or _is_out_of_time(trainer.arguments.exit_duration_in_mins, started)
            )
            if is_last or must_stop or trainer.steps_done % trainer.arguments.save_interval == 0:
                if is_writer:
                    store.flush(attempt)
                trainer.save()
            if must_stop:
                dist.barrier()
                return
    if is_writer:
        data = digest_of([row["batch_hash"] for row in store.metrics()])
        store.update(state="finished", fingerprints={**store.manifest().fingerprints, "data": data})
    dist.barrier()


def _texts(run: RunSpec) -> tuple[Text, torch.Tensor | None]:
    """Return the text to train on and, in an ablation, the held-out sequences."""
    assert run.data
    text, held_out = Text.open(run.data), run.held_out
    if not (held_out and run.held_out_text):
        return text, None
    sequences = Text.open(run.held_out_text).spread(sequences=held_out.sequences, length=held_out.length)
    return Text(text.content[: held_out.training_bytes]), sequences


def _is_evaluated(step: int, last_step: int) -> bool:
    return step * _EVALUATIONS // last_step > (step - 1) * _EVALUATIONS // last_step


def _is_out_of_time(minutes: int | None, started: float) -> bool:
    """Tell whether any rank's time is up. Each rank has its own clock, and all must stop at the same step."""
    if not minutes:
        return False
    is_late = torch.tensor(
        [int(time.monotonic() - started > 60 * minutes)], device=torch.cuda.current_device()
    )
    dist.all_reduce(is_late, op=dist.ReduceOp.MAX)
    return bool(is_late.item())


def train_one_step(
    trainer: RankTrainer, text: Text, *, order: int, in_turn: bool = False
) -> dict[str, float]:
    """Take the next step and return its metrics."""
    arguments, step = trainer.arguments, trainer.steps_done + 1
    started = time.perf_counter()
    batch = (text.batch_in_turn if in_turn else text.batch)(
        seed=arguments.seed,
        step=step,
        sequences=arguments.global_batch_size,
        length=arguments.seq_length,
        order=order,
    )
    share = trainer.share_of(batch)
    result = trainer.step(share)
    seconds = time.perf_counter() - started
    samples = step * arguments.global_batch_size
    return {
        "step": step,
        "loss": math.nan if result.loss is None else result.loss,
        **({} if result.grad_norm is None else {"grad_norm": result.grad_norm}),
        "param_norm": trainer.parameter_norm(),
        "learning_rate": result.learning_rate,
        "samples": samples,
        "tokens": samples * arguments.seq_length,
        "step_seconds": seconds,
        **({"peak_memory_mb": peak / 2**20} if (peak := torch.cuda.max_memory_allocated()) else {}),
        # Of what the ranks really took, so that two ranks reading the same rows would show.
        "batch_hash": trainer.sum_over_data_ranks(rows_hash(share)),
    }
