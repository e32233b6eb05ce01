"""Functions that tests run inside a rank, where torch and one Megatron are imported."""

import hashlib
import zlib

import torch

from twinrun.formats.spec import RunSpec
from twinrun.harness.megatron import emulation, weights
from twinrun.harness.megatron.ranks import build_trainer


def _digest(tensor):
    return hashlib.sha256(tensor.detach().float().contiguous().numpy().tobytes()).hexdigest()


def _gradient(name, step, shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(f"{name}{step}".encode())))


def _shard_of(parameter, whole):
    if not getattr(parameter, "is_gtp_weight_remat", False):
        return whole
    padded = torch.nn.functional.pad(whole, (0, 0, 0, parameter.pad_length))
    return padded.chunk(parameter.group.size())[parameter.group.rank()]


def weights_after_given_gradients(spec, rendezvous, steps=3, shards=1):
    """Give the optimizer the same whole gradients in any layout. Digests of each weight's `shards`."""
    trainer = build_trainer(RunSpec.from_json(spec), rendezvous, {})
    parameters = weights.named_parameters(trainer.model)
    for step in range(steps):
        for name, parameter in parameters.items():
            shape = weights.whole(parameter, parameter).shape
            parameter.main_grad.copy_(_shard_of(parameter, _gradient(name, step, shape)))
        trainer.optimizer.step()
    return {
        name: [_digest(rows) for rows in weights.whole(parameter, parameter).chunk(shards)]
        for name, parameter in parameters.items()
    }


def orthogonalized_shapes(spec, rendezvous):
    """For rank 0 of the layout: each Muon weight's rows, and the matrices that reach Newton-Schulz."""
    from emerging_optimizers.orthogonalized_optimizers import muon_utils

    run = RunSpec.from_json(spec)
    trainer = emulation.one_rank_of(run.flags, run.world_size, pad_for_alignment=run.pad_for_alignment)
    shapes = []
    muon_utils.newton_schulz = lambda matrix, *_, **__: shapes.append(list(matrix.shape)) or matrix
    seen = {}
    for name, held in emulation.assignments(trainer).items():
        if hasattr(held.optimizer, "orthogonalize"):
            held.optimizer.orthogonalize(held.parameter, torch.zeros_like(held.parameter))
            seen[name] = {"rows": held.parameter.size(0), "matrices": shapes.copy()}
            shapes.clear()
    return seen


def init_fingerprint(spec, rendezvous):
    return weights.fingerprint(build_trainer(RunSpec.from_json(spec), rendezvous, {}).model)


def imported_from(spec, rendezvous):
    import megatron.core
    import megatron.training

    return [megatron.core.__version__, megatron.core.__file__, megatron.training.__file__]


def adapt_something_missing(spec, rendezvous):
    from twinrun.harness.patching import replace

    replace("megatron.core.utils", "no_such_function", None)


def write_indexed_dataset(spec, rendezvous, prefix):
    import numpy as np
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=np.uint16)
    for length in range(20, 200):
        builder.add_document(torch.arange(length), [length])
    builder.finalize(f"{prefix}.idx")


def delta_rule_against_megatrons(spec, rendezvous):
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from megatron.core.ssm.gated_delta_net.gdn import torch_chunk_gated_delta_rule

    torch.manual_seed(0)
    inputs = *torch.randn(3, 2, 70, 2, 8), -torch.rand(2, 70, 2), torch.rand(2, 70, 2)
    ours, theirs = (
        rule(*inputs, use_qk_l2norm_in_kernel=True)[0]
        for rule in (chunk_gated_delta_rule, torch_chunk_gated_delta_rule)
    )
    return float((ours - theirs).norm() / theirs.norm())


def finds_transformer_engine(spec, rendezvous):
    from megatron.core.extensions import transformer_engine

    return transformer_engine.HAVE_TE


def documents_of(spec, rendezvous, prefix):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    dataset = IndexedDataset(prefix)
    return [dataset[index].tolist() for index in range(len(dataset))]
