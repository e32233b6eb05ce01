"""Progress bars, counters that nest, several jobs in one file, and the net under unknown formats."""

import io
import json
import math

import numpy as np
import pytest
from sample_logs import titan_line, warned, write
from tqdm import tqdm

from twinrun.analysis.readers import read
from twinrun.analysis.readers.runs import segments
from twinrun.cli import main
from twinrun.errors import InputError

LOSSES = [7.91, 7.22, 6.84, 6.55, 6.33, 6.17]
EVERY_STEP = [1, 2, 3, 4, 5, 6]


def curves(folder, text, metric=None):
    return [(run.steps.tolist(), run.values.tolist()) for run in read(write(folder, text), metric)]


def bar(title, count, total, postfix):
    counted = f"{100 * count // total:3}%|\u2588\u258c  | {count}/{total}"
    return f"\r{title}: {counted} [00:01<00:09,  2.10it/s{postfix}]"


def lightning(losses, length=3, validation_batches=0):
    """Draws as Lightning does: first the count, and then the loss."""
    text, shown, validated = "", "", ""
    total = length + validation_batches
    for at, loss in enumerate(losses):
        title, count = f"Epoch {at // length}", at % length + 1
        text += bar(title, 0, total, shown + validated) * (count == 1) + bar(
            title, count, total, shown + validated
        )
        shown = f", train_loss_step={loss}"
        text += bar(title, count, total, shown + validated)
        if count == length:
            text += "".join(
                bar(title, later, total, shown + validated) * 2 for later in range(length + 1, total + 1)
            )
            validated = f", val_loss={9 - at / 10}"
            text += bar(title, total, total, shown + validated)
    return text + "\n"


def in_epochs(line, losses=LOSSES, length=3):
    return "".join(
        line.format(epoch=at // length + 1, batch=at % length + 1, step=at + 1, loss=loss) + "\n"
        for at, loss in enumerate(losses)
    )


@pytest.mark.parametrize(
    "line",
    [
        "Epoch(train)  [{epoch}][{batch}/3]  lr: 1.0e-03  loss: {loss}",
        "Epoch: [{epoch}][{batch}/3]\tTime 0.5 (0.5)\tLoss {loss} (7.00)",
        "Train: {epoch} [   {batch}/3 ( 50%)]  Loss: {loss} (7.50)",
        "[{epoch}/2][{batch}/3] loss: {loss}",
        "[{epoch},     {batch}] loss: {loss}",
        "[{step:06}/6] loss {loss} | 3.04 it/s | batch 16",
        "Loss after {step} steps: {loss}",
        " [==>...]  Step: 50ms | Loss: {loss} | Acc: 10.0% (128/1280) {step}/6",
        "Epoch {epoch}, Batch {batch}, Loss (mean over 100): {loss}",
        "Steps:  50%|##   | {step}/6 [00:01<00:09,  1.10it/s, lr=0.0001, step_loss={loss}]",
        "Epoch {epoch}:  50% {batch}/3 [00:01<00:09,  1.10s/it, loss={loss}]",
        "{epoch}/2:  50%|\u00e2\u2013\u02c6  | {batch}/3 [00:01<00:09,  1.10s/batch, loss={loss}]",
        "Epoch {epoch}: |          | {batch}/? [00:01<00:00,  1.10it/s, val_loss=9.5, loss={loss}]",
        "{step}it [00:01,  1.10it/s, loss={loss}]",
        "Epoch {epoch} \u2501\u2501\u2578 {batch}/3 0:00:01 \u2022 0:00:09 1.10it/s loss: {loss}",
        " 50%|#  | 1/6 [00:01<00:09,  1.10it/s]2026-01-05 10:00:00 step {step} loss {loss}",
        "Progress on:train {step}.0it/6it postfix:loss={loss}",
        '{{"loss": "{loss}", "num_updates": "{step}e+00"}} done',
    ],
)
def test_counters_make_one_axis(tmp_path, line):
    assert curves(tmp_path, "starting\n" + in_epochs(line)) == [(EVERY_STEP, LOSSES)]


@pytest.mark.parametrize("above", [True, False], ids=["headings", "summaries"])
def test_the_epoch_may_stand_on_lines_of_its_own(tmp_path, above):
    def job(losses):
        parts = [in_epochs("batch {batch} loss {loss}", losses[at : at + 3]) for at in (0, 3)]
        return "".join(
            f"Epoch {epoch}/2\n{part}" if above else f"{part}Epoch {epoch} took 9 s\n"
            for epoch, part in enumerate(parts, 1)
        )

    others = [loss + 1 for loss in LOSSES]
    assert curves(tmp_path, job(LOSSES) + job(others)) == [(EVERY_STEP, LOSSES), (EVERY_STEP, others)]


@pytest.mark.parametrize(
    ("second", "runs"), [([4.1, 4.0, 3.9, 3.8, 3.7, 3.6], 1), ([7.9, 7.2, 6.8, 6.5, 6.3, 6.1], 2)]
)
def test_bars_that_name_no_epoch_are_one_run_only_if_the_loss_goes_on(tmp_path, second, runs):
    passes = [[7.91, 7.22, 6.84, 5.55, 4.63, 4.27], second]
    text = "".join(
        bar("train", at, 6, f", loss={loss}") for losses in passes for at, loss in enumerate(losses, 1)
    )
    found = read(write(tmp_path, text + "\n"))
    assert len(found) == runs and warned(found[0], "taken for an epoch") == (runs == 1)


def test_a_blow_up_after_the_first_validation_passes_no_gate(tmp_path):
    sound = write(tmp_path, lightning(LOSSES), "sound.log")
    blown = write(tmp_path, lightning([*LOSSES[:4], 66.3, 96.1]), "blown.log")
    assert main(["compare", "-a", str(sound), "-b", str(blown), "--require", "equivalent"]) == 1
    assert read(blown)[0].values[-1] == 96.1


@pytest.mark.parametrize("last", [6.55, math.nan], ids=["repeats", "NaN"])
def test_a_loss_that_is_measured_again_and_comes_out_the_same_is_a_point(tmp_path, last):
    losses = [7.91, 7.22, 7.22, 6.55, last, last]
    np.testing.assert_equal(curves(tmp_path, lightning(losses)), [(EVERY_STEP, losses)])


@pytest.mark.parametrize("seconds_between_counts", [0, 3600])
@pytest.mark.parametrize("title", ["Epoch {}", "train"])
def test_a_loss_may_repeat_at_any_step_of_real_bars(tmp_path, title, seconds_between_counts):
    for repeated in range(1, 24):
        losses, drawn = [round(8 - at / 5, 2) for at in range(24)], io.StringIO()
        losses[repeated] = losses[repeated - 1]
        for epoch, batches in enumerate((losses[:8], losses[8:16], losses[16:]), 1):
            loop = tqdm(
                batches, title.format(epoch), file=drawn, mininterval=seconds_between_counts, miniters=1
            )
            for loss in loop:
                loop.set_postfix(loss=f"{loss:.2f}")
        assert curves(tmp_path, drawn.getvalue()) == [(list(range(1, 25)), losses)]


def test_a_value_that_a_bar_only_keeps_showing_is_no_point(tmp_path):
    text = "".join(bar("train", count, 30, f", loss={9 - count // 10}.5") for count in range(1, 31))
    assert curves(tmp_path, text + "\n") == [([1, 10, 20, 30], [9.5, 8.5, 7.5, 6.5])]
    assert curves(tmp_path, lightning(LOSSES), "val_loss") == [([3, 6], [8.8, 8.5])]
    assert curves(tmp_path, lightning(LOSSES, validation_batches=2)) == [([1, 2, 3, 6, 7, 8], LOSSES)]


@pytest.mark.parametrize("epochs_left", [1, 2])
def test_a_log_that_begins_in_a_later_epoch_keeps_its_steps(tmp_path, epochs_left):
    losses, first = [round(9 - at / 7, 2) for at in range(12)], 12 - 3 * epochs_left
    from_1 = in_epochs("Epoch {epoch}/4 step {batch}/3 loss {loss}", losses)
    for text, heading in ((lightning(losses), f"Epoch {first // 3}"), (from_1, f"Epoch {first // 3 + 1}")):
        [(steps, values)] = curves(tmp_path, text[text.index(heading) :])
        assert (steps[-3 * epochs_left :], values[-3 * epochs_left :]) == (
            list(range(first + 1, 13)),
            losses[first:],
        )


def test_a_long_bar_is_read_alike_in_bulk(tmp_path):
    losses = [round(9 - at / 500, 3) for at in range(1500)]
    assert curves(tmp_path, lightning(losses, length=500)) == [(list(range(1, 1501)), losses)]


def test_an_axis_of_epochs_is_called_that(tmp_path, capsys):
    def table(name, column, factor):
        rows = "".join(f"{at},{factor * loss:.4f}\n" for at, loss in enumerate(LOSSES))
        return str(write(tmp_path, f"{column},train_loss\n{rows}", name))

    arms = ["compare", "-a", table("a.csv", "epoch", 1), "-b", table("b.csv", "epoch", 1.004)]
    main(arms)
    shown = capsys.readouterr().out
    assert "at epoch 0, by" in shown and "5 epochs" in shown and "step 0" not in shown
    main([*arms, "--json"])
    [comparison] = json.loads(capsys.readouterr().out)["comparisons"]
    assert (comparison["axis"], comparison["first_difference"]["pattern"]) == ("epochs", "already_apart")
    assert main([*arms[:4], table("c.csv", "step", 1.004)]) == 2
    assert "logged by epoch" in capsys.readouterr().err


def test_a_bar_over_epochs_has_an_axis_of_epochs(tmp_path):
    text = "".join(bar("Epochs", at, 6, f", loss={loss}") for at, loss in enumerate(LOSSES, 1))
    [run] = read(write(tmp_path, text + "\n"))
    assert (run.axis, run.steps.tolist(), run.planned_steps) == ("epoch", EVERY_STEP, 6)


@pytest.mark.parametrize(
    "evaluation",
    [
        "Test: [{0}/2]\tLoss {1} (9.00)",
        "Epoch {2} [Val]:  50%|#  | {0}/2 [00:01<00:01,  1.10it/s, loss={1}]",
        "Epoch: [{2}][{0}/2]\tLoss {1} (9.00)",
    ],
)
def test_an_evaluations_own_batches_are_no_points(tmp_path, evaluation):
    line = "Epoch: [{epoch}][{batch}/3]\tLoss {loss} (7.00)"
    lines = in_epochs(line).splitlines(keepends=True)
    for epoch in (2, 1):
        lines[3 * epoch : 3 * epoch] = [
            evaluation.format(at, 9.5 + at + epoch, epoch) + "\n" for at in (1, 2)
        ]
    [run] = read(write(tmp_path, "".join(lines)))
    assert (run.steps.tolist(), run.values.tolist(), run.validation) == (EVERY_STEP, LOSSES, ())


@pytest.mark.parametrize(
    ("drawn", "stray"),
    [
        ("50/50 [==========] - 1s 9ms/step - loss: {}", "50/50 [==========] - 1s 9ms/step - loss: 9.5\n"),
        ("50/50 - 1s - 9ms/step - loss: {}", "7/7 - 0s - 9ms/step - loss: 9.5\n"),
        (
            "\x1b[1m50/50\x1b[0m \u2501\u2501 0s 9ms/step - loss: 9.9\b\b\r"
            "50/50 \u2501\u2501 1s 9ms/step - loss: {}",
            "1/7 \u2501\u2501 0s 9ms/step - loss: 9.4\r7/7 \u2501\u2501 0s 9ms/step - loss: 9.5\n",
        ),
    ],
)
def test_keras(tmp_path, drawn, stray):
    text = "".join(f"Epoch {epoch}/6\n{drawn.format(loss)}\n" for epoch, loss in enumerate(LOSSES, 1))
    for ending in ("", stray):
        [run] = read(write(tmp_path, text + ending))
        assert (run.steps.tolist(), run.values.tolist()) == ([50 * epoch for epoch in EVERY_STEP], LOSSES)
        assert run.planned_steps == 300 and warned(run, "belongs to no epoch") == bool(ending)


@pytest.mark.parametrize(("offset", "steps"), [(1, [1, 2, 3]), (0, [0, 1, 2])], ids=["completed", "from 0"])
def test_iterations_nest_in_an_optimizer_step(tmp_path, offset, steps):
    text = "".join(
        f"iter {at + 1} step {(at + offset) // 2} | loss: {loss}\n" for at, loss in enumerate(LOSSES)
    )
    [run] = read(write(tmp_path, text))
    assert (run.steps.tolist(), run.values.tolist(), run.warnings) == (steps, LOSSES[1::2], ())


@pytest.mark.parametrize(
    "summary",
    [
        "epoch {epoch} step {step} train_loss {mean}",
        "end of epoch {epoch} | mean | loss {mean} | step {step}",
        "Epoch {epoch} - Average loss: {mean}",
    ],
)
def test_a_steps_loss_beside_an_epochs_mean_needs_no_question(tmp_path, summary):
    lines = in_epochs("epoch {epoch} step {step} loss {loss}").splitlines(keepends=True)
    for epoch in (2, 1):
        lines.insert(3 * epoch, summary.format(epoch=epoch, step=3 * epoch, mean=9.5 - epoch) + "\n")
    assert curves(tmp_path, "".join(lines)) == [(EVERY_STEP, LOSSES)]
    if "train_loss" in summary:
        assert curves(tmp_path, "".join(lines), "train_loss") == [([3, 6], [8.5, 7.5])]


def test_the_same_in_records(tmp_path):
    rows = [{"step": step, "loss": loss} for step, loss in zip(EVERY_STEP, LOSSES, strict=True)]
    rows[3:3] = [{"step": 3, "train_loss": 7.3}]
    assert curves(tmp_path, "".join(json.dumps(row) + "\n" for row in rows)) == [(EVERY_STEP, LOSSES)]
    with pytest.raises(InputError, match="several losses"):
        read(write(tmp_path, "step,loss_g,loss_d\n1,3.5,0.5\n2,,0.4\n3,,0.3\n4,2.5,0.2\n"))


def trainer(numbers, per_line, digits=".2f"):
    return "".join(
        f"{{'loss': {5 + 1 / number:.4f}, 'epoch': {number * per_line:{digits}}}}\n" for number in numbers
    )


@pytest.mark.parametrize(
    ("per_line", "digits"), [(0.0317, ".2f"), (0.00317, ".4g"), (0.25, ".2f"), (1, ".1f")]
)
@pytest.mark.parametrize("first", [1, 11])
def test_a_resumed_trainers_lines_are_placed_by_their_epoch(tmp_path, per_line, digits, first):
    [run] = read(write(tmp_path, trainer(range(first, 41), per_line, digits)))
    assert run.steps.tolist() == list(range(first, 41)) and warned(run, "resume") == (first > 1)
    [whole] = read(
        write(tmp_path, trainer(range(1, 26), per_line, digits) + trainer(range(21, 41), per_line, digits))
    )
    assert (whole.steps.tolist(), whole.resumed_at) == (list(range(1, 41)), (21,))


@pytest.mark.parametrize("first_step", [[], [0.1]], ids=["plain", "logging_first_step"])
def test_a_resumed_trainers_log_is_stitched_to_the_earlier_one(tmp_path, first_step):
    def run_of(numbers, name):
        return read(write(tmp_path, trainer(numbers, 0.0317, ".4g"), name))[0]

    whole = run_of([*first_step, *range(1, 41)], "whole.log")
    [joined] = segments.stitch(
        [run_of([*first_step, *range(1, 26)], "1.log"), run_of(range(21, 41), "2.log")]
    )
    assert whole.steps[-1] == 40 and not warned(joined, "disagree")
    assert (joined.steps.tolist(), joined.values.tolist()) == (whole.steps.tolist(), whole.values.tolist())


def test_lines_that_two_nodes_print_alike_count_once(tmp_path):
    lines = trainer(range(1, 9), 0.25).splitlines(keepends=True)
    assert curves(tmp_path, "".join(line * 2 for line in lines)) == curves(tmp_path, "".join(lines))
    assert curves(tmp_path, "".join([*lines, lines[-1]]))[0][0] == list(range(1, 10))


def test_an_evaluation_that_counts_in_other_units_takes_the_curves_step(tmp_path):
    text = in_epochs("iter {step}0 step {step} | loss: {loss}\niter {step}0: val loss {loss}")
    assert curves(tmp_path, text, "validation_loss") == [(EVERY_STEP, LOSSES)]


def test_a_rounded_step_is_refused(tmp_path):
    with pytest.raises(InputError, match="step is rounded"):
        read(write(tmp_path, in_epochs("step:{epoch}K loss:{loss}")))
    assert curves(tmp_path, in_epochs("step:{step}K loss:{loss}"))[0][0][-1] == 6000


def test_a_trainers_lines_that_cannot_be_placed_exactly(tmp_path):
    assert read(write(tmp_path, trainer(range(101, 105), 0.0317)))[0].axis == "epoch"
    assert warned(read(write(tmp_path, trainer(range(101, 121), 0.00317)))[0], "give or take")
    with pytest.raises(InputError, match="replayed lines cannot be placed"):
        read(write(tmp_path, trainer(range(1, 41), 0.00317) + trainer([31], 0.00317)))


def job(steps, total="", offset=0.0, name="loss"):
    return "".join(f"step {step}{total} {name} {5 + 1 / (step + 1) + offset:.4f}\n" for step in steps)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (job([1, 2, 3, 4]), job(range(2, 13, 2), offset=1)),
        (job([1, 2, 3, 4], "/4"), job([10, 20, 30], "/30", 1)),
        (job([0, 100, 200], "/250"), job(range(0, 550, 100), "/550", 1)),
        (job([1, 2], "/9"), job(range(1, 21), "/20", 1)),
        (job([101, 102, 103], "/103"), job([101, 102, 103], "/103", 1)),
        (job([1, 2, 3]), job(range(1, 21), offset=1, name="sft_loss")),
        (job(range(1, 11)), job(range(1, 21), offset=1)),
        (job(range(1, 21)), in_epochs("Fine-tuning loss: {loss}")),
    ],
    ids=[
        "interval",
        "goes forward",
        "last due line",
        "plan",
        "from one checkpoint",
        "wording",
        "no plan",
        "no step",
    ],
)
def test_two_jobs_in_one_file_are_two_runs(tmp_path, first, second):
    assert curves(tmp_path, first + second) == curves(tmp_path, first) + curves(tmp_path, second)


@pytest.mark.parametrize(
    "earlier", [job([10, 20], "/60", 1), job([10, 20, 30], "/30")], ids=["false start", "extended"]
)
def test_attempts_of_one_job_are_one_run(tmp_path, earlier):
    later = job(range(10 if "/60" in earlier else 40, 61, 10), "/60")
    assert curves(tmp_path, earlier + later) == curves(tmp_path, job(range(10, 61, 10)))


def test_a_restart_without_a_plan_is_known_by_its_first_loss(tmp_path):
    earlier = job([1]) + job(range(2, 11), offset=0.01)
    assert curves(tmp_path, earlier + job(range(1, 21))) == curves(tmp_path, job(range(1, 21)))


def test_a_job_does_not_inherit_the_plan_of_the_one_before(tmp_path):
    for first in (job([1, 2, 3], "/3"), in_epochs("epoch {epoch}/2 step {batch}/3 loss {loss}")):
        runs = read(write(tmp_path, first + in_epochs("epoch {epoch} step {batch} loss 1{loss}")))
        assert [run.planned_steps for run in runs] == [runs[0].steps[-1], None]


def test_a_resume_at_another_interval_voids_what_it_passes_over(tmp_path):
    [(steps, values)] = curves(tmp_path, job(range(1, 31)) + job(range(20, 41, 5), offset=1))
    assert steps == [*range(1, 20), 20, 25, 30, 35, 40] and min(values[19:]) > 6


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"Base model - Loss: 3.44\nTuned model - Loss: {loss}\n" for loss in LOSSES[:3]),
        "".join(f"Trial {at} finished with loss: {loss}\n" for at, loss in enumerate(LOSSES)),
        "".join(f"{{'eval_loss': {loss}, 'epoch': 3.0}}\n" for loss in LOSSES),
    ],
)
def test_result_lines_are_no_curve(tmp_path, text):
    with pytest.raises(InputError, match="separate results"):
        read(write(tmp_path, text))


@pytest.mark.parametrize(
    ("odd", "at", "cause"),
    [
        ("step {} loss <1.5>", [21], "1 of its lines look like those of the curve.*step 21 loss <1.5>"),
        ("step {} loss n/a", range(2, 20, 2), "9 of its lines look like"),
        ("step {} val | loss 1.5", [21, 22, 23, 24], "stop at step 20, and 3 lines like .* go on to step 24"),
        ("step {} loss n/a", [7], None),
        ("step {} val | loss 1.5", [10, 20, 21], None),
        ("step {} loss scale 1024.0", range(1, 22), None),
    ],
)
def test_lines_like_the_curves_that_go_unused_are_refused(tmp_path, odd, at, cause):
    text = "".join(
        job([step] * (step <= 20)) + f"{odd.format(step)}\n" * (step in at) for step in range(1, 30)
    )
    if cause is None:
        assert curves(tmp_path, text) == curves(tmp_path, job(range(1, 21)))
    else:
        with pytest.raises(InputError, match=cause):
            read(write(tmp_path, text))


@pytest.mark.parametrize(("odd", "is_refused"), [([5], False), ([20], True), (range(2, 20, 2), True)])
def test_the_same_for_torchtitan(tmp_path, odd, is_refused):
    lines = [titan_line(step, 9 - step / 9) for step in range(1, 21)]
    for step in odd:
        lines[step - 1] = lines[step - 1].replace("memory:", "z: 0.5 memory:")
    if is_refused:
        with pytest.raises(InputError, match=r"train\.log: \d+ of its lines look like.*z: 0\.5.*--pattern"):
            read(write(tmp_path, "".join(lines)))
    else:
        assert read(write(tmp_path, "".join(lines)))[0].steps.size == 19


@pytest.mark.parametrize("renamed", ["train_loss", "sft_loss"])
def test_records_whose_loss_is_renamed_on_the_way_get_a_question(tmp_path, renamed):
    rows = [{"step": step, "loss" if step < 20 else renamed: 9 - step / 9} for step in range(23)]
    with pytest.raises(InputError, match=f"several losses.*'loss', '{renamed}'"):
        read(write(tmp_path, "".join(json.dumps(row) + "\n" for row in rows)))


def test_a_nan_before_the_counter_first_moves_is_a_loss_and_no_placeholder(tmp_path):
    drawn = [(0, 7.91), (0, 9000.5), (0, "nan"), (3, "nan"), (3, "nan"), (3, "nan"), (3, "nan"), (6, "nan")]
    [(steps, values)] = curves(
        tmp_path, "".join(bar("Epoch 1", at, 6, f", loss={loss}") for at, loss in drawn)
    )
    assert (steps[:3], values[:2], math.isnan(values[2])) == ([1, 2, 3], [7.91, 9000.5], True)
