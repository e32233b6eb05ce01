"""Check that two arms start from the same weights and see the same data. Otherwise there is no verdict."""

from collections.abc import Mapping

from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec
from twinrun.formats.store import FINGERPRINTS, ExperimentFolder
from twinrun.launch.plan import preparation
from twinrun.launch.plan.experiment import Experiment, PlannedComparison
from twinrun.launch.plan.resolve import Settings

_DECIDE_THE_DATA = (
    *("seed", "global_batch_size", "seq_length", "train_iters", "train_samples", "exit_interval"),
    *("rampup_batch_size", "step_batch_size_schedule", "dataloader_type", "split", "mock_data"),
    *("data_path", "train_data_path", "data_args_path", "per_split_data_args_path"),
    *("tokenizer_type", "tokenizer_model", "vocab_file", "merge_file", "vocab_size"),
    "iterations_to_skip",
)
# This loader deals out the data by rank.
_DECIDE_CYCLIC_DATA = (
    "micro_batch_size",
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "context_parallel_size",
)
# A shared init would cancel these in silence.
_DECIDE_THE_INIT = ("init_method_std", "embedding_init_method_std", "init_method_xavier_uniform")
# The built-in trainer draws these layouts' weights in another order, or rounds them in another way.
_NEED_A_SHARED_INIT = (
    *("pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size", "expert_model_parallel_size"),
    *("fp16", "fp8_param_gather", "fp4_param_gather"),
)


def check_settings(comparison: PlannedComparison, settings: Mapping[str, Settings]) -> None:
    """Refuse, before training, arms whose fingerprints are sure to differ."""
    baseline, candidate = (settings[run.id] for run in comparison.runs(1))
    is_cyclic = baseline.get("dataloader_type") == "cyclic"
    deciding = {
        "data": _DECIDE_THE_DATA + _DECIDE_CYCLIC_DATA * is_cyclic,
        "init": _DECIDE_THE_INIT if comparison.baseline[0].trainer == "megatron" else (),
    }
    for kind, names in deciding.items():
        # Two releases need not have the same settings.
        for name in (name for name in names if name in baseline and name in candidate):
            if baseline[name] != candidate[name]:
                raise InputError(
                    f"{comparison.name}: the arms would not {FINGERPRINTS[kind]}, since {name} is "
                    f"{baseline[name]} in the baseline and {candidate[name]} in the candidate. "
                    "Set it for both arms."
                )
    if comparison.baseline[0].trainer == "builtin":
        for name in _NEED_A_SHARED_INIT:
            if baseline.get(name) != candidate.get(name) and name in baseline.keys() & candidate.keys():
                raise InputError(
                    f"{comparison.name}: the built-in trainer cannot start arms that differ in {name} "
                    "from the same weights. Use trainer=megatron, which saves one init for both."
                )


def check_run(run: RunSpec, experiment: Experiment, folder: ExperimentFolder) -> None:
    """Hold one run to its partner and to the first pair, so that a mismatch costs no more steps."""
    for each in experiment.comparisons:
        for pair in zip(each.baseline, each.candidate, strict=True):
            if run.id in (pair[0].id, pair[1].id):
                check_fingerprints(each.name, [*each.runs(1), *pair], folder)


def check_fingerprints(comparison: str, runs: list[RunSpec], folder: ExperimentFolder) -> None:
    """Compare what these runs of a comparison have measured so far. Runs with one seed must all agree."""
    seen: dict[tuple[str, object], tuple[str, str]] = {}
    for run in [preparation.check_job(run) for run in runs if run.trainer == "megatron"] + runs:
        if not (stored := folder.run(run.id)).exists():
            continue
        manifest = stored.manifest()
        for kind, meaning in FINGERPRINTS.items():
            if (fingerprint := manifest.fingerprints.get(kind)) is None:
                if manifest.state == "finished" and run.purpose == "train":
                    raise InputError(
                        f"{stored.path} has no {kind} fingerprint. Train it again with fresh=true."
                    )
                continue
            other, expected = seen.setdefault((kind, run.flags["seed"]), (run.name, fingerprint))
            if fingerprint != expected:
                raise InputError(
                    f"{comparison}: no verdict, because {other} and {run.name} did not {meaning} "
                    f"({kind} fingerprints {expected} and {fingerprint}). A difference in their loss would "
                    "not be the change's alone. Set what decides that for both arms, not for one."
                )
