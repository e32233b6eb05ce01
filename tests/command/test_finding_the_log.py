"""Where a command's losses are found, at which steps they lie, and when its run counts as finished."""

import json
import os
import sys
from pathlib import Path

import pytest

from twinrun.frameworks.command.logs import StepProgress, places, read_losses

TRAINER = """import sys, torch, transformers
out, seed, steps, saves = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
transformers.set_seed(seed)
shape = transformers.GPT2Config(vocab_size=128, n_positions=16, n_embd=16, n_layer=1, n_head=2)
model, rows = transformers.GPT2LMHeadModel(shape), torch.tensor(list(open("text.txt", "rb").read(800)))
settings = transformers.TrainingArguments(out, max_steps=steps, logging_steps=5, save_strategy=saves)
data = [{"input_ids": row, "labels": row} for row in rows.view(-1, 16)]
transformers.Trainer(model, settings, train_dataset=data).train()
"""


def reading(tmp_path, lines, taken):
    (log := tmp_path / "log").write_text("".join(f"{line}\n" for line in lines))
    progress = StepProgress(planned=100, taken=taken)
    losses = read_losses(log, None, progress)
    return losses, losses.reaches_the_end(progress)


@pytest.mark.parametrize(
    ("steps", "taken", "has_finished"),
    [
        ([*range(1, 11), 40, 70], 0, False),
        ([0, 10, 20, 30, 70], 0, False),
        ([0, 35, 70], 0, False),
        ([0, 35, 70], 70, False),
        ([0, 35, 70], 100, True),
        (range(0, 71, 10), 100, False),
        (range(0, 100, 10), 91, False),
        (range(0, 100, 10), 97, True),
        (range(0, 100, 10), 0, True),
        (range(4, 100, 5), 0, True),
        (range(1, 101), 25, True),
    ],
)
def test_a_run_has_finished_only_if_it_is_seen_to_reach_its_end(tmp_path, steps, taken, has_finished):
    lines = (f"step {step}: loss {3 - step / 100:.4f}" for step in steps)
    assert reading(tmp_path, lines, taken)[1] == has_finished


@pytest.mark.parametrize(
    ("line", "count", "taken", "steps"),
    [
        ("{{'loss': {loss}, 'epoch': 0.{number}}}", 5, 100, [20, 40, 60, 80, 100]),
        ("{{'loss': {loss}, 'epoch': 0.{number}}}", 5, 0, [1, 2, 3, 4, 5]),
        ("step {number}: loss {loss}", 5, 100, [1, 2, 3, 4, 5]),
        ("step {number}: loss {loss}", 400, 100, list(range(1, 101))),
        ("epoch {number}: loss {loss}", 4, 100, [25, 50, 75, 100]),
        ("epoch {number}: loss {loss}", 4, 700, [1, 2, 3, 4]),
    ],
)
def test_losses_lie_at_the_steps_that_the_optimizer_took(tmp_path, line, count, taken, steps):
    lines = (line.format(number=number, loss=3 + 1 / (number + 6)) for number in range(1, count + 1))
    losses, has_finished = reading(tmp_path, lines, taken)
    assert (losses.steps, has_finished) == (steps, steps[-1] == 100)


def test_a_trainers_own_new_files_come_before_what_it_prints(tmp_path):
    names = (
        "a/checkpoint-5/trainer_state.json",
        "logs/version_0/metrics.csv",
        "logs/version_1/metrics.csv",
        "my.jsonl",
    )
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(json.dumps({}))
    os.utime(tmp_path / names[1], ns=(1, 1))
    found = [os.path.relpath(place, tmp_path) for place in places(tmp_path / "printed", [tmp_path], 2)]
    assert found == ["a", names[2], "printed", names[3]]


def test_a_log_is_found_without_being_named_and_a_mistake_ends_the_launch(
    project, launch, monkeypatch, tmp_path
):
    monkeypatch.setattr("twinrun.processes.machine.cores", lambda: 1)
    mistaken = launch(*project, "args=[--iters,40,--csv,loss.csv]", "+arm.args=[--lr,1]")
    assert mistaken.status == 3 and "it stopped at step 40 of 60, with status 0" in mistaken.stderr
    assert len(mistaken.runs()) == 1


@pytest.mark.slow
def test_an_unedited_trainer_script_works_with_or_without_checkpoints(project, launch):
    Path("hf.py").write_text(TRAINER)
    command = f"trainer.command={sys.executable} hf.py {{out}} {{seed}} {{steps}}"
    arms = "+baseline.args=[steps]", "+arm.args=['no']"
    ran = launch("trainer=command", command, "steps=42", "replicates=1", "record=1", *arms)
    assert ran.status == 0, ran.stderr
    saved, printed = (run.metrics() for run in ran.runs())
    assert [row["step"] for row in saved] == [row["step"] for row in printed] == list(range(5, 41, 5))
    assert [row["loss"] for row in saved] == pytest.approx([row["loss"] for row in printed], abs=1e-3)
