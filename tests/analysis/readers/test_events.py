import gzip
import json

import numpy as np
import pytest
from sample_logs import scalar, warned, write, write_events
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.util.tensor_util import make_tensor_proto

from twinrun.analysis.readers import read
from twinrun.errors import InputError


def text(name, content):
    return Summary.Value(tag=f"{name}/text_summary", tensor=make_tensor_proto([content.encode()]))


def megatron_events(path, steps, offset=0):
    summaries = [(0, text("seq_length", "4")), (0, text("seed", "1")), (0, text("hf_token", "sesame"))]
    for step in steps:
        for tag, value in (("learning-rate", 0.5), ("lm loss", 1000 - step + offset), ("grad-norm", 2)):
            summaries += [(step, scalar(tag, value)), (8 * step, scalar(f"{tag} vs samples", value))]
    return write_events(path, summaries)


def test_megatron_events_by_file_folder_or_gzip(tmp_path):
    path = megatron_events(tmp_path / "tb" / "events.out.tfevents.1", range(1, 201))
    for source in (path, tmp_path, write(tmp_path, gzip.compress(path.read_bytes()), "renamed")):
        [run] = read(source)
        assert run.values.tolist() == list(range(999, 799, -1))
        assert (run.samples[-1], run.tokens[-1], run.guards["grad_norm"][-1]) == (1600, 6400, 2)
        assert (run.sampling, run.settings, run.warnings) == (
            "single_step",
            {"seq_length": "4", "seed": "1"},
            (),
        )
    assert read(path)[0].location == read(tmp_path)[0].location
    assert read(path, "learning-rate")[0].values.tolist() == [0.5] * 200
    with pytest.raises(InputError, match="'lm loss', 'grad-norm', 'learning-rate'"):
        read(path, "typo")


def test_files_in_a_folder_are_attempts_and_folders_are_runs(tmp_path):
    megatron_events(tmp_path / "a" / "events.out.tfevents.1", range(1, 9))
    megatron_events(tmp_path / "a" / "events.out.tfevents.2", range(6, 11), offset=100)
    megatron_events(tmp_path / "b" / "events.out.tfevents.1", range(1, 4))
    restarted, other = read(tmp_path)
    assert restarted.values[4:6].tolist() == [995, 1094] and warned(restarted, "from 8 to 6")
    assert other.name.endswith("/b") and not other.warnings


def test_tensors_and_several_values_in_one_event(tmp_path):
    def tensor(value, dtype):
        return Summary.Value(tag="loss", tensor=make_tensor_proto(np.array(value, dtype)))

    summaries = [
        (0, scalar("lr", 1)),
        (1, [scalar("lr", 1), scalar("loss", 5)]),
        (2, tensor(4, np.float32)),
        (3, tensor(3, np.float64)),
        (3, Summary.Value(tag="picture", image=Summary.Image(encoded_image_string=bytes(3_000_000)))),
        (2**40, scalar("loss", 2)),
    ]
    [run] = read(write_events(tmp_path / "events", summaries))
    assert (run.steps.tolist(), run.values.tolist()) == ([1, 2, 3, 2**40], [5, 4, 3, 2])


def test_hugging_face_events_hold_means_and_arguments(tmp_path):
    tags = ("train/loss", "train/epoch", "train/learning_rate", "train/train_loss")
    summaries = [(0, text("args", json.dumps({"seed": 1, "hub_token": "sesame"})))]
    summaries += [(step, scalar(tag, 2)) for step in (10, 20) for tag in tags]
    [run] = read(write_events(tmp_path / "events", summaries))
    assert (run.metric, run.sampling, run.settings) == ("train/loss", "interval_mean", {"seed": "1"})


def test_torchtitan_events_from_the_wrong_stage(tmp_path):
    with pytest.raises(InputError, match="wrong pipeline stage"):
        read(write_events(tmp_path / "events", [(1, scalar("loss_metrics/global_avg_loss", -1))]))


def test_cut_off_record_is_dropped_and_a_damaged_one_refused(tmp_path):
    whole = write_events(
        tmp_path / "events", [(step, scalar("loss", step)) for step in (1, 2, 3)]
    ).read_bytes()
    for cut in [whole[:-missing] for missing in range(1, 40)] + [whole[:-20] + bytes(500)]:
        [run] = read(write(tmp_path, cut))
        assert run.steps.tolist() == [1, 2] and warned(run, "cut off")
    damaged = whole.replace(np.float32(2).tobytes(), np.float32(7).tobytes())
    with pytest.raises(InputError, match="checksum"):
        read(write(tmp_path, damaged))
