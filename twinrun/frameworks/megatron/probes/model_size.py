"""Count an arm's parameters and FLOPs by building its model without memory for its tensors."""

import dataclasses
import re

from twinrun.errors import TwinrunError
from twinrun.formats.spec import ModelSize, RunSpec, digest_of
from twinrun.frameworks.megatron.arms.held_out import TOKENIZER_FLAG
from twinrun.frameworks.megatron.probes.portable import portable
from twinrun.processes.programs import call, harness
from twinrun.processes.workers import Workers

_BUILD_SECONDS = 600
_KEEPS_THE_SHAPE = re.compile(
    r"(.*-)?lr(-.*)?|(.*-)?weight-decay.*|optimizer|(adam|muon|sgd|soap)-.*|clip-grad|seed|.*init-method.*"
    r"|(global|micro)-batch-size|train-(iters|samples)|exit-interval|eval-.*|.*-dropout|.*data-path|split"
)


def model_sizes(runs: list[RunSpec], workers: Workers) -> dict[str, ModelSize]:
    """Return each run's size by its id. A model that cannot be built here may still train, and has none."""
    by_shape = {_shape(run): run for run in runs}
    sizes = {shape: _measure_size(run, workers) for shape, run in by_shape.items()}
    return {run.id: size for run in runs if (size := sizes[_shape(run)])}


def _shape(run: RunSpec) -> str:
    shaping = {name: value for name, value in run.flags.items() if not _KEEPS_THE_SHAPE.fullmatch(name)}
    return digest_of([shaping, run.env, run.code.digest, run.script and run.script.digest])


def _measure_size(run: RunSpec, workers: Workers) -> ModelSize | None:
    try:
        built, _ = portable([dataclasses.replace(run, device="cpu", ranks="real")] * 2).runs
        built = _with_its_tokenizer(built, run)
        task = workers.start(built, call(harness.megatron.model_size.measure, spec=built.to_json()))
        return ModelSize(**task.result(_BUILD_SECONDS))
    except TwinrunError:
        return None


def _with_its_tokenizer(built: RunSpec, run: RunSpec) -> RunSpec:
    """Undo the stand-in for a script's tokenizer, since that alone knows the size of the vocabulary."""
    if not run.script or run.flags.get("tokenizer-type") == "NullTokenizer":
        return built
    tokenizer_flags = {
        name: value
        for name, value in run.flags.items()
        if TOKENIZER_FLAG.fullmatch(name) or name == "vocab-size"
    }
    kept = {name: value for name, value in built.flags.items() if name != "vocab-size"}
    return dataclasses.replace(built, flags=kept | tokenizer_flags)
