"""What the recorder does for CUDA graphs, Transformer Engine and pyxis, on stand-ins of their interfaces."""

import sys

import pytest
import torch

from twinrun.harness.record.sitecustomize import restore_image_path
from twinrun.harness.record.twinrun_recorder.precision import computing_bits, nudge, stored_bits
from twinrun.harness.record.twinrun_recorder.shards import Shard
from twinrun.harness.record.twinrun_recorder.sketch import sketch
from twinrun.workflows.diff_records import diff_records


class Quantized(torch.Tensor):
    """Like Transformer Engine's MXFP8 weight, it gives a wide dtype and refuses to be reshaped."""

    @staticmethod
    def __new__(cls, values):
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)

    def __init__(self, values):
        self.quantize_(values)

    @classmethod
    def __torch_dispatch__(cls, function, *_, **__):
        raise RuntimeError(f"{function} is not supported")

    def quantize_(self, values):
        self.narrow_values = values.to(torch.float8_e4m3fn)

    def dequantize(self):
        return self.narrow_values.to(self.dtype)


def test_a_quantized_weight_is_sketched_and_nudged_in_its_own_precision():
    weight = Quantized(torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).bfloat16())
    before, whole = weight.dequantize(), Shard.all_of(weight.shape)
    assert stored_bits(weight) == 3
    assert torch.equal(sketch(weight, whole, 32), sketch(before, whole, 32))
    nudge(weight, 1, 7)
    assert 0 < (weight.dequantize() != before).float().mean() < 0.2


def test_transformer_engines_products_of_fp32_count_as_tf32():
    class OnGpu(torch.nn.Parameter):
        is_cuda = True

    of_engine, plain = (
        type("Linear", (torch.nn.Linear,), {"__module__": "transformer_engine.pytorch"})(2, 2),
        torch.nn.Linear(2, 2),
    )
    of_engine.weight, plain.weight = OnGpu(torch.ones(2, 2)), OnGpu(torch.ones(2, 2))
    assert (computing_bits([of_engine]), computing_bits([plain])) == (10, 23)


@pytest.mark.slow
def test_passes_that_a_cuda_graph_captures_and_replays_change_no_answer(job):
    graphed = job("accumulated graphed")
    assert "twinrun" not in graphed.stderr
    result = diff_records(job("").folder, graphed.folder)
    assert (result.findings, result.incomplete) == ([], None)
    assert (
        diff_records(job("").folder, job("accumulated graphed factor=2").folder).findings[0].cause
        == "loss scale"
    )


@pytest.mark.parametrize("is_container", [True, False])
def test_an_images_own_path_is_put_back(tmp_path, monkeypatch, is_container):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/environment").write_text("PATH=/bin\nPYTHONPATH=/opt/a:/opt/b\n")
    if is_container:
        (tmp_path / "etc/rc").touch()
    for name in ("PYTHONPATH", "TWINRUN_HOST_PATH"):
        monkeypatch.setenv(name, "/recorder:/host")
    monkeypatch.setattr(sys, "path", ["/recorder", "/host", "/lib"])
    restore_image_path(tmp_path)
    assert sys.path == ["/recorder", *(["/opt/a", "/opt/b"] if is_container else ["/host"]), "/lib"]
