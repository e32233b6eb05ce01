import json

import pytest
from sample_logs import PUBLIC_DATA, megatron_line, needs_public_data, scalar, warned, write, write_events

from twinrun.analysis.readers import read
from twinrun.errors import InputError

ANSWERS = {
    folder / name: answer
    for folder in (PUBLIC_DATA / "small-logs", PUBLIC_DATA / "pasted-logs")
    if folder.is_dir()
    for name, answer in json.loads((folder / "expected.json").read_text()).items()
}


def curves(path, metric=None):
    return [(run.steps.tolist(), run.values.tolist()) for run in read(path, metric)]


@needs_public_data
@pytest.mark.parametrize("path", ANSWERS, ids=lambda path: path.name)
def test_small_log_gives_its_known_answer(path):
    answer = ANSWERS[path]
    if "refusal" in answer:
        with pytest.raises(InputError, match="separate results"):
            read(path)
        return
    runs = read(path)
    assert len(runs) == 1 + ("second_run" in answer)
    if "steps" in answer:
        readings = [[answer, answer.get("second_run")][: len(runs)], [answer.get("also_right", answer)]]
        assert curves(path) in [[(run["steps"], run["values"]) for run in reading] for reading in readings]
    assert not any(warned(run, "Replays") for run in runs)
    if "warnings" in answer:
        assert list(runs[0].warnings) == answer["warnings"]
    if "throughput" in answer:
        assert curves(path, "throughput") == [(answer["steps"], answer["throughput"])]
    if "grad_norm" in answer:
        assert runs[0].guards["grad_norm"][0] == answer["grad_norm"]
    if "tokens_per_step" in answer:
        assert (runs[0].tokens == runs[0].steps * answer["tokens_per_step"]).all()


@pytest.mark.parametrize(
    ("document", "steps"),
    [
        ({"10": {"lm loss": 2.5}, "5": {"lm loss": 3.5, "note": "x"}, "max_alloc": 7.5}, [5, 10]),
        ({"lm loss": [3.5, 2.5], "memo info": [{"rank": 0}], "throughput": ["9.5"]}, [1, 2]),
        ({"lm loss:": {"values": [3.5, 2.5], "rtol": 0.05}}, [1, 2]),
    ],
    ids=["Megatron-Bridge", "MindSpeed", "FlagScale"],
)
def test_golden_values(tmp_path, document, steps):
    [run] = read(write(tmp_path, json.dumps(document)))
    assert (run.metric, run.steps.tolist(), run.values.tolist()) == ("lm loss", steps, [3.5, 2.5])
    assert warned(run, "numbered from 1") == (steps == [1, 2])
    for pasted in ("```json\n{}\n```\n", "// nightly\n{}\n"):
        assert curves(write(tmp_path, pasted.format(json.dumps(document, indent=1)))) == [(steps, [3.5, 2.5])]
    with pytest.raises(InputError):
        read(write(tmp_path, json.dumps(document, indent=1)[1:]))


def test_swift(tmp_path):
    rows = [{"loss": 3.5}, {"loss": 2.5}, {"train_runtime": 9.0, "train_loss": 3.0}]
    text = "".join(
        json.dumps(row | {"global_step/max_steps": f"{at}/6"}) + "\n" for at, row in enumerate(rows, 1)
    )
    [run] = read(write(tmp_path, text))
    assert (run.steps.tolist(), run.values.tolist(), run.planned_steps) == ([1, 2], [3.5, 2.5], 6)


def test_mlflow_file_and_folder(tmp_path):
    lines = "1700000000050 3.5 0\n1700000000100 2.5 10\n"
    loss = write(tmp_path, lines, "run/metrics/train/loss")
    norm = write(tmp_path, lines.replace(".5", ".25"), "run/metrics/train/grad_norm")
    for source in (loss, tmp_path / "run", tmp_path / "run/metrics"):
        [run] = read(source)
        assert (run.metric, run.steps.tolist(), run.values.tolist()) == ("train/loss", [0, 10], [3.5, 2.5])
    assert run.guards["grad_norm"].tolist() == [3.25, 2.25] and not run.warnings
    with pytest.raises(InputError, match="no training loss"):
        read(norm)
    [copied] = read(write(tmp_path, lines + "1700000000150 2.25 2", "copy"))
    assert copied.steps.tolist() == [0, 10] and warned(copied, "cut off") and warned(copied, "does not name")


@pytest.mark.parametrize("header", ["step,old,new,diff", "Step,loss (old),loss (new),loss diff %"])
def test_runs_as_columns(tmp_path, header):
    path = write(tmp_path, header + "\n1,3.5,3.6,0.1\n2,2.5,2.7,0.2\n3,2.25,,\n")
    expected = [([1, 2, 3], [3.5, 2.5, 2.25]), ([1, 2], [3.6, 2.7])]
    assert curves(path) == expected
    assert curves(f"{path}#{header.split(',')[2]}") == expected[1:]


@pytest.mark.parametrize(
    "text",
    [
        "step,train,val\n1,3.5,3.6\n2,2.5,2.7\n",
        "step,a,b\n1,3.5,0.001\n2,2.5,0.002\n",
        "step,loss_a,loss_b\n1,3.5,1.5\n2,2.5,1.25\n",
        "step,ce_loss,total_loss\n1,3.5,3.6\n2,2.5,2.6\n",
    ],
)
def test_columns_that_are_metrics_are_not_runs(tmp_path, text):
    path = write(tmp_path, text)
    with pytest.raises(InputError, match="Choose with --metric"):
        read(path)
    assert curves(f"{path}#{text.split(',')[1]}") == [([1, 2], [3.5, 2.5])]


STEADY = {
    "Megatron": megatron_line(1, 5.5, extra=" throughput per GPU (TFLOP/s/GPU): 400.0 |")
    + "".join(
        f"[Rank {rank}] (after 1 iterations) memory (MB) | allocated: 1.0 | max allocated: {peak} | x: 1\n"
        for rank, peak in enumerate((70.0, 60.0))
    )
    + " validation loss at iteration 1 | lm loss value: 3.500000E+00 | lm loss PPL: 2.000000E+01 | \n",
    "printed": "step 1 | loss 5.5 | tok/s 400 | mem 10 | peak mem 70\n"
    "step 1 | eval loss 3.5 | test loss 9.5\n",
    "table": "step,loss,eval/loss,perf/tokens_per_second,eval/samples_per_second,max_memory\n"
    "1,5.5,3.5,400,9,70\n",
}


@pytest.mark.parametrize("style", [*STEADY, "events"])
def test_steady_names(tmp_path, style):
    tags = {"lm loss": 5.5, "lm loss validation": 3.5, "lm loss validation ppl": 33, "throughput": 400}
    tags |= {"mem-allocated-bytes": 10, "mem-max-allocated-bytes": 70, "mem-allocated-count": 5}
    path = write_events(tmp_path / "events", [(1, scalar(*tag)) for tag in tags.items()])
    path = write(tmp_path, STEADY[style]) if style in STEADY else path
    found = [read(path, name)[0].values[-1] for name in ("loss", "validation_loss", "throughput", "memory")]
    assert found == [5.5, 3.5, 400, 70]
