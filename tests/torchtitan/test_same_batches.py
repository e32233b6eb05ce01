"""Ranks of any data-parallel degree can take the batches of any other."""

import types
from dataclasses import dataclass

import pytest
import torch

from twinrun.errors import InputError
from twinrun.harness.torchtitan.same_batches import read_as_degree


def rows_of_two_steps(degree, streams=None, extra=None):
    @dataclass
    class Loader:
        def build(self, *, dp_world_size, dp_rank, local_batch_size, **_):
            batches = torch.arange(dp_rank, 48, dp_world_size).split(local_batch_size)
            return [({"input": rows[:, None], **(extra or {})}, -rows) for rows in batches]

    training = types.SimpleNamespace(global_batch_size=12, local_batch_size=1)
    config = types.SimpleNamespace(dataloader=Loader(), training=training)
    if streams:
        read_as_degree(config, streams)
    ranks = [
        iter(config.dataloader.build(dp_world_size=degree, dp_rank=rank, local_batch_size=1))
        for rank in range(degree)
    ]
    steps = [[next(rank) for rank in ranks for _ in range(12 // degree)] for _ in range(2)]
    return [[(inputs["input"].item(), labels.item()) for inputs, labels in step] for step in steps]


@pytest.mark.parametrize(("degree", "streams"), [(2, 1), (1, 4), (3, 4), (6, 4), (12, 2)])
def test_each_step_has_the_other_degrees_rows(degree, streams):
    assert rows_of_two_steps(degree, streams) == rows_of_two_steps(streams) != rows_of_two_steps(degree)


def test_batches_that_cannot_be_cut_by_row_are_refused():
    with pytest.raises(InputError, match="one data-parallel degree"):
        rows_of_two_steps(2, 1, extra={"patches": torch.zeros(5)})
