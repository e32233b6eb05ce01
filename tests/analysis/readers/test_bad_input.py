import contextlib
import gzip
import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_logs import megatron_log, scalar, titan_line, warned, write, write_events

from twinrun.analysis.readers import files, read
from twinrun.errors import InputError


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b" \n\n", "is empty"),
        (gzip.compress(b"", mtime=0), "is empty"),
        (bytes(range(256)) * 20, "is a binary file"),
        (b"Dear all,\nthe loss looks fine at each step.\n", "no loss line of a known framework"),
        (b'{"name": "a package", "version": 3}', "no loss line of a known framework"),
    ],
)
def test_unreadable_file_gets_the_list_of_formats(tmp_path, content, cause):
    with pytest.raises(InputError, match=f"{cause}.*Megatron.*torchtitan.*NeMo.*TensorBoard.*CSV"):
        read(write(tmp_path, content))


def test_places_that_hold_no_log(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (("missing", "does not exist"), ("pipe", "is a pipe"), (".", "no run folder")):
        with pytest.raises(InputError, match=cause):
            read(tmp_path / name)


def test_line_limit(tmp_path):
    log = megatron_log([1, 2])
    assert read(write(tmp_path, log + "x" * files.LINE_LIMIT + "\n"))[0].steps.size == 2
    with pytest.raises(InputError, match="line longer than the limit of 16 MiB"):
        read(write(tmp_path, log + "x" * (files.LINE_LIMIT + 1) + "\n"))


def test_archive_that_would_pass_the_limit_is_refused_from_its_start(tmp_path):
    member = gzip.compress((b"x" * 1023 + b"\n") * 2**14)
    log = gzip.compress(megatron_log([1, 2]).encode())
    assert read(write(tmp_path, log + member * 5))[0].steps.size == 2
    # The damage at the end is never reached.
    with pytest.raises(InputError, match="decompress to more than the limit"):
        read(write(tmp_path, log + member * 6 + b"x" * (len(member) * 200)))


def test_document_limit(tmp_path):
    path = write(tmp_path, '{"log_history": []}')
    os.truncate(path, files.DOCUMENT_LIMIT + 1)
    with pytest.raises(InputError, match="larger than the limit of 128 MiB"):
        read(path)


def test_cut_off_archive_is_read_as_far_as_it_goes(tmp_path):
    whole = gzip.compress(megatron_log(range(1, 501)).encode())
    assert not read(write(tmp_path, whole))[0].warnings
    [run] = read(write(tmp_path, whole[: len(whole) // 2]))
    assert (
        100 < run.steps.size < 400 and np.isfinite(run.values).all() and warned(run, "gzip file is cut off")
    )


MLLOG = ':::MLLOG {"key": "train_loss", "value": 3.5, "metadata": {"samples_count": %d}}\n'
NEMO = "Training epoch 0, iteration 1/9 | global_step: %d | reduced_train_loss: 3.5 | consumed_samples: 8\n"
SAMPLES = [
    megatron_log([1, 2, 3], seq_length=4, log_interval=1),
    "Trainer is initialized with global batch size 4, sequence length 8\n"
    + titan_line(1, 3)
    + titan_line(2, 2),
    MLLOG % 1 + MLLOG % 2,
    NEMO % 1 + NEMO % 2,
    "run,step,loss,tokens,grad_norm\na,1,3.5,10,1\na,2,2.5,20,1\nb,1,3.25,10,1",
    '"Step","a - loss","a - loss__MIN"\n"1","3","3"\n"2","2","2"\n',
    "Wall time,Step,Value\n1.5,1,3\n2.5,2,2\n",
    "1 3.5\n2 2.5\n",
    "val loss 3.6\nepoch 1/2 step 1/9 | loss 3.5 | norm 1.5\nepoch 2/2 step 1/9 | loss 2.5 | norm 1.5\n",
    "{'loss': 3.5, 'epoch': 0.1}\n{'loss': 0.0, 'epoch': 0.2}\n{'train_runtime': 2.5, 'epoch': 0.2}\n",
    "step 1 loss 3.5\nstep 2 loss 2.5\nstep 1 loss 3.25\nstep 2 loss 2.25 val loss 2.5\n",
    "".join(
        f"\rEpoch {at // 3}: 33%|#| {at % 3}/3 [00:01<00:09, 2.1it/s, loss={9 - at}.5, val_loss={at // 3}.5]"
        for at in range(7)
    ),
    "".join(f"Epoch {at}/3\n5/5 [======] - 1s - loss: {9 - at}.5 - val_loss: 3.5\n" for at in (1, 2, 3)),
    "".join(f"{{'loss': {9 - at}.5, 'epoch': 0.{at}}}\n" for at in (1, 2, 3, 4, 3, 4, 5)),
    "".join(f"iter {at} step {at // 2} [{at}/9] loss: {9 - at}.5\n" for at in range(1, 6)),
    '{"cells": [{"cell_type": "code", "outputs": [{"name": "stdout", "text": ["step 1 loss 3.5\\n"]}]}]}',
    "<table><tr><th>Step</th><th>Loss</th></tr><tr><td>1</td><td>3.5</td></tr></table>",
    "step|loss\n1|3.5\n2|2.5\n\nnote|text\na|b\n\nepoch,batch,loss\n1,1,3.5\n1,2,3.25\n2,1,2.5\n",
    "loss = [3.5, 2.5,\n 2.25, 2.125]\n",
    "1700000000050 3.5 0\n1700000000100 2.5 1\n",
    "step,old,new\n1,3.5,3.25\n2,2.5,2.25\n",
    "epoch,step,phase,loss\n0,1,train,3.5\n0,2,train,3.25\n1,1,train,2.5\n1,1,val,2.75\n",
    '{"0": {"lm loss": 3.5}, "1": {"lm loss": 2.5}}',
    'a:\n{"loss": 3.5, "global_step/max_steps": "1/6"}\n{"loss": 2.5, "global_step/max_steps": "2/6"}\n',
    '{"step": 1, "loss": 3, "tokens": 5}\n{"step": 2, "loss": 2, "tokens": 9}\n',
    json.dumps({"log_history": [{"step": 1, "loss": 3}, {"step": 2, "loss": 2}]}),
    json.dumps(
        {"lm loss": {"start_step": 0, "step_interval": 5, "values": [3, 2]}, "x": {"values": {"1": 2}}}
    ),
]
SPLINTERS = [
    b"",
    *b'\n | , ; " : - . 0 e [ ] { } null nan inf true [1] {} 1e999 \x00 \xff \x1b[ \t'.split(b" "),
    b"9" * 400,
]
EDITS = st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 12), st.sampled_from(SPLINTERS)), max_size=5)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged")


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.integers(0, len(SAMPLES) + 1), EDITS, st.sampled_from([None, None, "loss", "step", "tokens"]))
def test_damaged_log_gives_a_sound_run_or_an_input_error(scratch, which, edits, metric):
    events = write_events(scratch / "events", [(1, scalar("loss", 3)), (2, scalar("loss", 2))]).read_bytes()
    content = [*map(str.encode, SAMPLES), events, gzip.compress(SAMPLES[0].encode(), mtime=0)][which]
    for place, removed, inserted in edits:
        place %= len(content) + 1
        content = content[:place] + inserted + content[place + removed :]
    with contextlib.suppress(InputError):
        for run in read(write(scratch, content), metric):
            assert run.steps.size == run.values.size > 0
            assert np.isfinite(run.steps).all() and (np.diff(run.steps) > 0).all()
            assert all(text.isprintable() for text in (run.name, run.metric, *run.warnings))
