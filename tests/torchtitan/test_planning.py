"""What `trainer=torchtitan` plans and refuses, with torchtitan's own parser."""

import importlib.metadata
import re

import pytest

from twinrun.frameworks.torchtitan import assets, checkpoints, sources

TP2 = "+arm.args=[--parallelism.tensor_parallel_degree,2]"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.slow
def test_a_dry_run_shows_the_resolved_difference_and_names_the_default_assets(titan):
    planned = titan(TP2, "+args=[activation-checkpoint:full]", "dry_run=true")
    said = planned.stdout + planned.stderr
    assert planned.status == 0, said
    assert re.search(r"parallelism.tensor_parallel_degree +1 +2", said)
    assert "byte-level tokenizer" in said and "baseline's batches" not in said
    assert not planned.out.exists()


@pytest.mark.slow
def test_gpus_on_a_cluster_get_the_words_that_a_cpu_gets(titan):
    def words(*where):
        planned = titan(TP2, "dry_run=true", "vary=seed", "cluster=slurm", *where)
        assert planned.status == 0, planned.stderr
        return set(re.findall(r" -- (--checkpoint.*)", re.sub(r"[0-9a-f]{16}", "ID", planned.stdout)))

    assert words("device=cuda", "cluster.gpus_per_node=2") == words() != set()


@pytest.mark.slow
def test_the_layout_of_a_config_function_decides_the_ranks_and_another_data_degree_reads_alike(titan):
    planned = titan("+arm.args=[--config,sharded]", "+args=[--training.global_batch_size,6]", "dry_run=true")
    said = " ".join((planned.stdout + planned.stderr).split())
    assert planned.status == 0, said
    assert "world_size 1 6" in said and "degrees are 1 and 3" in said and "--data-streams=1" in said


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        slow(["+arm.args=[--parallelism.data_parallel_shard_degree,2]"], "2 and 4 sequences a step"),
        slow(["+arm.args=[--training.seq_len,8]"], "would not see the same data"),
        slow(["+arm.args=[--config,other_init]"], "seed checkpoint would cancel"),
        slow(["+arm.args=[--compile.enable]"], "no effect on a CPU"),
        (["+args=[--training.stepz,8]"], "torchtitan refused its arguments: .*training.stepz"),
        slow(["trainer.config=absent"], "'absent' not found"),
        (["+args=[--debug.seed=3]"], "Use seed=N"),
        (["+args=[--checkpoint.no-enable]"], "sets --checkpoint.enable itself"),
        slow(["+args=[--checkpoint.initial_load_path,/elsewhere]"], "initial_load_path must be None"),
        slow(["+args=[--hf_assets_path,absent]"], "There is no tokenizer in absent"),
        slow(["+args=[--dataloader.dataset_path,./absent]"], "does not exist"),
        slow([TP2, "world_size=3"], "a multiple of 2 ranks"),
        (["+flags.lr=0.1"], "cannot act on Megatron's flags"),
        (["code.path=/"], "has no torchtitan/train.py"),
    ],
)
def test_it_refuses_before_anything_is_written(titan, overrides, message):
    refused = titan(*overrides)
    assert refused.status == 2
    assert re.search(message, " ".join(refused.stderr.split())), refused.stderr
    assert not refused.out.exists()


@pytest.mark.slow
def test_the_users_own_assets_replace_the_default_ones(titan, tmp_path):
    assets.write(tmp_path)
    override = f"+args=[--hf_assets_path,{tmp_path}/tokenizer,--dataloader.dataset_path,{tmp_path}/text]"
    planned = titan(override, "dry_run=true")
    assert planned.status == 0, planned.stderr
    assert "byte-level" not in planned.stdout + planned.stderr and "data-cache" not in planned.stdout


def test_a_copy_for_a_queued_job_is_the_same_torchtitan_until_it_is_edited(tmp_path):
    installed = sources.torchtitan(None)
    sources.copy(installed, copy := tmp_path / "copy")
    assert sources.torchtitan(str(copy)).digest == installed.digest
    (copy / "torchtitan/trainer.py").write_text("")
    assert sources.torchtitan(str(copy)).digest != installed.digest


def test_a_missing_extra_is_one_line_that_says_what_to_install(titan, monkeypatch):
    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "distribution", absent)
    refused = titan()
    assert refused.status == 2
    (line,) = refused.stderr.splitlines()
    assert "Install twinrun[torchtitan]" in line


def test_a_run_resumes_from_no_checkpoint_that_is_cut_off_or_ahead_of_its_record(tmp_path):
    whole = (".metadata", "__0_0.distcp")
    for step, names in {4: whole, 8: whole[1:], 12: whole}.items():
        checkpoints.of_step(tmp_path, step).mkdir()
        for name in names:
            (checkpoints.of_step(tmp_path, step) / name).touch()
    assert checkpoints.saved_step(tmp_path) == 12
    checkpoints.repair(tmp_path, recorded_until=10)
    assert [path.name for path in tmp_path.iterdir()] == ["step-4"]
