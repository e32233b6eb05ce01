"""The contract with each supported release of megatron-core."""

import math

import pytest

from twinrun.configs.compose import compose
from twinrun.errors import InputError
from twinrun.frameworks.megatron.arms.sources import megatron

RELEASES = ["0.19.2", "0.21.0"]


@pytest.mark.parametrize("release", RELEASES)
def test_a_rank_imports_only_the_megatron_that_was_named(in_ranks, release):
    folder = megatron(compose([f"code=megatron-{release}"]).shared.code).path
    ((version, core, training),) = in_ranks("rank_probes:imported_from", f"code=megatron-{release}")
    assert version.startswith(release)
    assert core.startswith(folder) and training.startswith(folder)


@pytest.mark.parametrize("release", RELEASES)
def test_real_gtp_ranks_train_the_model_of_unsharded_ones(launch, release):
    ran = launch(
        "arm=gtp2", "optimizer=adam", "ranks=real", f"code=megatron-{release}", "steps=6", "replicates=1"
    )
    assert ran.status == 0, ran.stderr
    sharded, whole = ([row["loss"] for row in run.metrics()] for run in ran.runs())
    assert sharded == pytest.approx(whole, rel=1e-5)
    assert whole[0] == pytest.approx(math.log(256), rel=0.02)
    assert whole[-1] < 0.9 * whole[0]


@pytest.mark.parametrize("more", [[], ["+flags.swiglu=true"]], ids=["gelu", "swiglu"])
def test_one_seed_gives_one_init_in_each_layout_and_another_seed_another(in_ranks, more):
    def fingerprints(*overrides):
        return set(in_ranks("rank_probes:init_fingerprint", *more, *overrides))

    whole = fingerprints("arm=tp1")
    assert fingerprints("arm=tp2", "ranks=real") == whole
    assert fingerprints("arm=gtp2", "ranks=real", "code.pad_for_alignment=48") == whole
    assert fingerprints("arm=tp1", "seed=7") != whole


def test_an_adaptation_whose_target_is_missing_is_an_error(in_ranks):
    with pytest.raises(InputError, match="no_such_function"):
        in_ranks("rank_probes:adapt_something_missing")
