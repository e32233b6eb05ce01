import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_logs import titan_line, warned, write

from twinrun.analysis.readers import read
from twinrun.analysis.readers.printouts.collector import Collector
from twinrun.cli import main
from twinrun.errors import InputError

LOSSES = [8.1858, 7.5346, 7.1183, 6.8192]
STEPS = [10, 20, 30, 40]
SPELLINGS = {
    "nanoGPT": "iter {step}: loss {loss}, time 20.00ms, mfu -100.00%",
    "build-nanogpt": "step {step:5d} | loss: {loss} | lr 1.0e-04 | norm: 1.5 | dt: 300.00ms | tok/sec: 9.5",
    "build-nanogpt's file": "{step} train {loss}",
    "speedrun": "step:{step}/40 train_loss:{loss} train_time:90ms step_avg:nanms",
    "nanochat": "step {step:05d}/00040 (2.50%) | loss: {loss} | lrm: 1.00 | tok/sec: 1,070,000",
    "llm.c": "step {step:4d}/40 | loss {loss} (+nanz)| norm 1.5 (+nanz)| 300.1 ms | 41.2% bf16 MFU | 9 tok/s",
    "llm.c's file": "s:{step} trl:{loss} lr:0.000100 norm:1.50",
    "torchtune": "Step {step} | loss:{loss} lr:2e-05 tokens_per_second_per_gpu:812.5 ",
    "torchtune's bar": "\r1|{step}|Loss: {loss}:  25%|\u2588\u258c  | {step}/40 [00:05<00:15,  2.00it/s]",
    "nanotron": "01/17/2024 14:02:16 [INFO|DP=0|PP=0|TP=0|ip-10-0-1-2]: iteration: {step} / 40 | "
    "consumed_tokens: 85.8G | elapsed_time_per_iteration_ms: 1.5K | lm_loss: {loss} | grad_norm: 1.5",
    "verl": "\x1b[36m(Runner pid=71)\x1b[0m step:{step} - train/loss:{loss} - train/lr(1e-3):0.010",
    "litgpt": "Epoch 1 | iter {step}0 step {step} | loss train: {loss}, val: n/a | iter time: 9.5 ms (step)",
    "ms-swift": "{{'loss': {loss}, 'epoch': 0.01, 'global_step/max_steps': '{step}/40', 'eta': '1m 2s'}}",
    "logger": "2026-01-05 10:00:00,123 INFO [test_run.py:88] global_step={step}, loss={loss}",
    "JSON after a prefix": 'INFO:root: {{"loss": {loss}, "step": {step}}}',
    "exponents": "Batch: {step}/ 40 | LR: 2.97e-04 |Loss: {loss} | eps:1.0e-8",
    "date and rank": "01/05 10:00:00 - [0/8] - Iter(train) [ {step}/40]  loss: {loss}",
    "brackets": "Epoch [1/3], Step [{step}/40], Loss: {loss}",
    "tqdm": "\rEpoch 0:  25%|##5  | {step}/40 [00:05<00:15,  2.00it/s, loss={loss}, v_num=3]",
    "tensor": "step{step} loss tensor({loss}, device='cuda:0')",
    "sentence": "Training loss at step {step}: {loss}",
    "step on its own line": "[step={step}/40]\n    train/CrossEntropyLoss={loss}",
}


def printed(line, steps=STEPS, losses=LOSSES):
    return "".join(
        line.format(step=step, loss=loss) + "\n" for step, loss in zip(steps, losses, strict=False)
    )


def read_text(folder, text, metric=None, **options):
    [run] = read(write(folder, text), metric, **options)
    return run


@pytest.mark.parametrize("loop", SPELLINGS)
def test_usual_spellings(tmp_path, loop):
    noise = "max_steps = 40\nloss = 0.0\nwarmup steps: 5\n"
    run = read_text(tmp_path, noise + printed(SPELLINGS[loop]) + "Saved at step 40 in 2.5 s\n")
    assert (run.steps.tolist(), run.values.tolist(), run.kind) == (STEPS, LOSSES, "training_loss")
    assert not run.warnings or loop == "step on its own line"
    # torchtune's bar counts one epoch, and its step all of them.
    assert run.planned_steps == (40 if "40" in SPELLINGS[loop] and loop != "torchtune's bar" else None)
    assert run.tokens is None and run.resolution == 1e-4
    broken = read_text(tmp_path, printed(SPELLINGS[loop], losses=[*LOSSES[:3], math.nan]))
    assert np.isfinite(broken.values).tolist() == [True, True, True, False]


def test_every_number_on_the_line_is_a_metric(tmp_path):
    text = printed(SPELLINGS["llm.c"])
    run = read_text(tmp_path, text)
    assert (run.planned_steps, run.guards["grad_norm"][0]) == (40, 1.5)
    assert [read_text(tmp_path, text, name).values[0] for name in ("bf16 MFU", "throughput")] == [41.2, 9]
    assert read_text(tmp_path, printed(SPELLINGS["nanotron"])).step_seconds[0] == 1.5
    assert read_text(tmp_path, printed(SPELLINGS["verl"]), "train/lr(1e-3)").values[0] == 0.01
    titan = titan_line(1, 8.0) + titan_line(2, 7.0)
    assert [read_text(tmp_path, titan, name).values[1] for name in ("memory", "throughput")] == [9.1, 12345]


@pytest.mark.parametrize(
    "evaluation",
    [
        "step {step}: train loss 9.9, val loss {loss}",
        "iter {step}: loss 9.9, val_loss {loss}",
        "[eval] iter {step}: loss {loss}",
        "Validation step {step} | loss {loss}",
        "dev | iter {step}: loss {loss}",
        "iter {step}: loss {loss} split=val",
        "validation loss: {loss}",
    ],
)
def test_evaluation_lines_are_not_the_training_curve(tmp_path, evaluation):
    text = "".join(
        printed("iter {step}: loss {loss}", [step], [loss]) + printed(evaluation, [step], [loss + 1])
        for step, loss in zip(STEPS, LOSSES, strict=True)
    )
    run = read_text(tmp_path, text)
    assert (run.values.tolist(), run.warnings) == (LOSSES, ())
    held_out = read_text(tmp_path, text, "validation_loss")
    assert (held_out.kind, held_out.steps.tolist()) == ("validation_loss", STEPS)
    assert held_out.values.tolist() == [loss + 1 for loss in LOSSES]


def test_a_line_that_now_and_then_adds_the_validation_loss_is_a_point(tmp_path):
    text = "step 1 loss 5.5\nstep 2 loss 4.5 val_loss 4.7\nstep 3 loss 3.5\n"
    assert read_text(tmp_path, text).values.tolist() == [5.5, 4.5, 3.5]


def test_source_code_above_a_log_with_only_a_validation_loss(tmp_path):
    source = 'val_loss = 0\ntrain_loss = 0.0\n# step:5 val_loss:1.5\nlog(f"step:{step} val_loss:{x:.4f}")\n'
    source += 'val_loss_every = 125\nline = f"step:{step} val_loss:{val_loss:.4f} {ms/(steps-1):.2f}"\n'
    run = read_text(tmp_path, source + printed("step:{step}/40 val_loss:{loss}\nstep:{step}/40 time:9ms"))
    assert (run.metric, run.kind, run.values.tolist()) == ("val_loss", "validation_loss", LOSSES)


@pytest.mark.parametrize("start", ['{"lr": 0.1,\n "steps": 40}\n', "model, step, loss\n"])
def test_output_that_begins_like_json_or_a_table(tmp_path, start):
    assert read_text(tmp_path, start + printed(SPELLINGS["nanoGPT"])).values.tolist() == LOSSES


@pytest.mark.parametrize("quote", ["", "'"])
def test_hugging_face_console_has_no_step(tmp_path, quote):
    line = f" 5%|# | {{step}}/99 [00:01<00:09]{{{{'loss': {quote}{{loss}}{quote}, 'epoch': 0.01}}}}"
    text = printed(line) + "{'eval_loss': 7.25, 'epoch': 0.01}\n"
    run = read_text(tmp_path, text + "{'train_runtime': 12.5, 'train_loss': 7.0, 'epoch': 0.01}\n")
    assert (run.steps.tolist(), run.values.tolist(), run.ended_on_purpose) == ([1, 2, 3, 4], LOSSES, True)
    assert warned(run, "No step is printed") and not read_text(tmp_path, text).ended_on_purpose
    assert read_text(tmp_path, text, "eval_loss").steps.tolist() == [4]


def test_hugging_face_console_of_two_jobs(tmp_path):
    first, second = (printed("{{'loss': {loss}, 'epoch': 0.{step}}}", steps) for steps in (STEPS, STEPS[1:]))
    assert [
        run.steps.size
        for run in read(write(tmp_path, first + "{'train_runtime': 1.5}\n" + second.replace("858", "9")))
    ] == [4, 3]
    resumed = read_text(tmp_path, first + second)
    assert (resumed.values.tolist(), resumed.resumed_at) == ([LOSSES[0], *LOSSES[:3]], (2,))


def test_generated_text_between_the_lines(tmp_path):
    prose = "".join(f"Step 1: we have x{'abcdefghij'[at % 10]}{at} 5 apples\n" for at in range(2100))
    assert read_text(tmp_path, prose + printed(SPELLINGS["nanoGPT"])).values.tolist() == LOSSES


@pytest.mark.parametrize(
    ("line", "first", "counted"),
    [("epoch {0} step {1} loss {2}", 0, [0, 5, 10, 15]), ("Epoch {0} [{1}/12] loss {2}", 5, [5, 10, 17, 22])],
)
def test_steps_that_start_again_with_each_epoch_are_one_run(tmp_path, line, first, counted):
    text = "".join(
        line.format(1 + at // 2, first + at % 2 * 5, loss) + "\n" for at, loss in enumerate(LOSSES)
    )
    run = read_text(tmp_path, text)
    assert (run.steps.tolist(), run.values.tolist()) == (counted, LOSSES) and warned(run, "each epoch")


@pytest.mark.parametrize(
    ("line", "question"),
    [
        ("step {step} loss_g {loss} loss_d 0.5", "several losses.*--metric: 'loss_g', 'loss_d'"),
        ("step {step} loss {loss} lr 0.1\nstep {step} loss 9.5 ppl 7.5", "two kinds of line.*--pattern"),
        ("[rank0] step {step} loss {loss}\n[rank1] step {step} loss 9.5", "several ranks or runs.*--pattern"),
        ("step {step} loss 3,125", "decimal comma"),
        ("step {step} loss 3,1", "decimal comma"),
    ],
)
def test_two_readings_get_a_question(tmp_path, line, question):
    with pytest.raises(InputError, match=question):
        read(write(tmp_path, printed(line)))


def test_a_date_is_no_step(tmp_path):
    run = read_text(tmp_path, printed("{step}/05 10:00:00 loss {loss}"))
    assert run.steps.tolist() == [1, 2, 3, 4] and warned(run, "No step is printed")


def test_ranks_that_agree_or_share_a_line_are_one_curve(tmp_path):
    run = read_text(tmp_path, printed("[rank0] step {step} loss {loss} [rank1] step {step} loss {loss}"))
    assert (run.values.tolist(), run.warnings) == (LOSSES, ())


@pytest.mark.parametrize("line", ["step {step} loss {loss}", "step {step} loss {loss} lr 0.125"])
def test_cut_off_last_line_never_gives_a_wrong_loss(tmp_path, line):
    text = printed(line).rstrip()
    for end in range(text.rindex("\n"), len(text) + 1):
        values = read_text(tmp_path, text[:end]).values.tolist()
        assert values == LOSSES or (values == LOSSES[:3] and end < len(text))


ODD_LINES = [
    "step {step} | loss 3.25 | norm 1.5",
    "step {step} | loss nan | norm inf",
    "step {step} | loss 1.5e+01 | norm 1,200.5",
    "step {step} | loss 3.25 | norm 1.5 | val loss 3.5",
    "[eval] step {step} | loss 3.75 | norm 1.5",
    "step 115 | loss 3.0 | norm 1.5",
    "saved step {step}",
    "",
]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.sampled_from(ODD_LINES), max_size=20))
def test_reading_many_lines_at_once_equals_reading_them_singly(lines):
    start = printed(ODD_LINES[0], range(120), [0] * 120)
    rest = "".join(line.format(step=step) + "\n" for step, line in enumerate(lines, 120))
    singly, at_once = Collector(None), Collector(None)
    singly.read(start + rest)
    at_once.read(start)
    at_once.read(rest)
    found = [[lines.columns for lines in collector.kinds()] for collector in (singly, at_once)]
    np.testing.assert_equal(*found)


PATTERN = r"@(?P<step>\d+) of (?P<planned_steps>\d+) -> (?P<loss>\S+) (?P<grad_norm>\S+)"
UNUSUAL = printed("@{step} of 40 -> {loss} 1.5")


def test_pattern_reads_the_rest(tmp_path, capsys):
    run = read_text(tmp_path, "hello\n" + UNUSUAL, pattern=PATTERN)
    assert (run.steps.tolist(), run.values.tolist(), run.planned_steps) == (STEPS, LOSSES, 40)
    assert run.guards["grad_norm"].tolist() == [1.5] * 4
    path, other = str(write(tmp_path, UNUSUAL)), str(write(tmp_path, UNUSUAL, "other.log"))
    assert main(["read", path]) == 2
    assert main(["read", path, "--pattern", PATTERN]) == 0
    assert "matched   @10 of 40 -> 8.1858 1.5" in capsys.readouterr().out
    assert main(["compare", "-a", path, "-b", other, "--pattern", PATTERN]) == 0


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (r"@(\d+) .* (\S+)", "needs the named groups"),
        (r"@(?P<step>\d+)", "needs the named groups"),
        (r"step (?P<step>\d+) (?P<loss>\S+)", "matches no line"),
        (r"(?P<step>", "no regular expression"),
        (r"@(?P<step>\d+) (?P<loss>\S+)", "'of', which is no number"),
    ],
)
def test_bad_pattern_is_refused_with_a_sample_line(tmp_path, capsys, pattern, cause):
    assert main(["read", str(write(tmp_path, UNUSUAL)), "--pattern", pattern]) == 2
    message = capsys.readouterr().err
    assert cause in message and "0 of 40 -> " in message
