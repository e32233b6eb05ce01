"""How the arms' settings differ, and whether that spoils the comparison."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from twinrun.formats.megatron_settings import DECIDE_THE_BATCH_SIZE, DECIDE_THE_SAMPLES, without_unused
from twinrun.formats.results import SettingDifference
from twinrun.formats.store import FINGERPRINTS
from twinrun.secrets import scrub, without_secrets

Settings = Mapping[str, str]

ABSENT = "(not set)"
_MOST_NAMED = 6
_MOST_ONE_SIDED = 10
_LONGEST_VALUE = 80

# Matched against the last part of a name, so that a config's `model.hidden_size` counts too.
_ESSENTIAL = {
    "model": re.compile(
        r"(en|de)coder_num_layers|(mtp_)?num_(hidden_)?layers|n_(layers?|heads?|embd|kv_heads)|d_model|dim"
        r"|(moe_)?(ffn_)?hidden_size|(moe_(shared_expert_)?)?intermediate_size|kv_channels|head_dim"
        r"|num_(attention_heads|query_groups|key_value_heads|(moe_|local_)?experts)|moe_router_topk"
        r"|moe_layer_freq|vocab_size|swiglu|squared_relu|normalization|position_embedding_type|flavor"
        r"|untie_embeddings_and_output_weights|tie_word_embeddings|multi_latent_attention|(q|kv)_lora_rank"
        r"|hybrid_(layer|override)_pattern|add_(bias_linear|qkv_bias)|submission_benchmark"
    ),
    # Megatron's names, then those of other trainers.
    "data": re.compile(
        "|".join(DECIDE_THE_SAMPLES)
        + r"|valid_data_path|(train|valid)_data_args_path|data_dir|dataset(_name|_path)?"
        r"|tokenizer_name_or_path|seq_len|max_sequence_length|block_size"
    ),
    "batch size": re.compile("|".join(DECIDE_THE_BATCH_SIZE) + r"|(train_)?batch_size|tokens_per_step"),
}
_NOISE = re.compile(
    r"(.*_)?(dir|path|file|folder|filename|host|hostname|port|addr|job_id|timestamp)|save|load"
    r"|((local|node|global)_)?rank|(local_)?process_index|device|(wandb|mlflow|comet|one_logger|otel)_.*"
    r"|(run|exp|experiment|job|app_tag_run)_(name|id)|submission_poc_.*"
    r"|(curr_)?iteration|(consumed|skipped)_(train|valid)_(samples|tokens)|do_(train|valid|test)"
)
_SEED = re.compile(r"(.*_)?seed")
_OBJECT_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_FINGERPRINTS = {f"twinrun.{kind}_fingerprint": meaning for kind, meaning in FINGERPRINTS.items()}


@dataclass(frozen=True)
class SettingsComparison:
    differences: list[SettingDifference]
    warnings: list[str]
    mixed_arms: list[str]
    """For each arm whose own runs differ in their settings, a clause that says how."""


def compare_settings(
    baseline_runs: Sequence[Settings], candidate_runs: Sequence[Settings]
) -> SettingsComparison:
    """Compare the arguments that the runs' logs hold. Runs without any take no part."""
    baseline, candidate = _values(baseline_runs), _values(candidate_runs)
    differing = sorted(
        name for name in baseline.keys() & candidate.keys() if baseline[name] != candidate[name]
    )
    differences = [
        SettingDifference(name, _shown(baseline[name]), _shown(candidate[name]))
        for name in differing
        if name not in _FINGERPRINTS
    ]
    warnings = []
    for subject, pattern in _ESSENTIAL.items():
        if found := [
            difference for difference in differences if pattern.fullmatch(_last_part(difference.name))
        ]:
            listed = _listed(
                f"{difference.name} {_short(difference.baseline)} vs {_short(difference.candidate)}"
                for difference in found
            )
            warnings.append(
                f"NOT A MATCHED PAIR: the arms differ in the {subject} ({listed}). "
                "Unless that is the change under test, the verdict says nothing about your change."
            )
    warnings += [
        f"NOT A MATCHED PAIR: the arms did not {meaning}."
        for name, meaning in _FINGERPRINTS.items()
        if name in differing
    ]
    mixed = _mixed_arm("baseline", baseline) + _mixed_arm("candidate", candidate)
    if baseline and candidate:
        differences += _settings_of_one_arm(baseline, candidate)
    elif baseline or candidate:
        warnings.append(
            f"The {'candidate' if baseline else 'baseline'}'s logs hold no arguments, "
            "so twinrun cannot check that the arms share their model, data and batch size."
        )
    return SettingsComparison(differences, warnings, mixed)


def changed_settings(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """Return the settings that matter, and that one run changed between two of its attempts."""
    return [
        name
        for name, value in without_secrets(after).items()
        if name in before
        and not _is_noise(name)
        and _OBJECT_ADDRESS.sub("", value) != _OBJECT_ADDRESS.sub("", scrub(before[name]))
    ]


def _values(runs: Sequence[Settings]) -> dict[str, set[str]]:
    """Map each setting that matters to the values that it takes in these runs."""
    values: dict[str, set[str]] = {}
    for index, settings in enumerate(runs):
        if index and settings == runs[index - 1]:
            continue
        for name, value in without_secrets(without_unused(settings)).items():
            if not _is_noise(name):
                values.setdefault(name, set()).add(_OBJECT_ADDRESS.sub("", value))
    return values


def _mixed_arm(arm: str, values: dict[str, set[str]]) -> list[str]:
    mixed = [
        f"{name} {_short(_shown(taken))}"
        for name, taken in sorted(values.items())
        if len(taken) > 1 and name not in _FINGERPRINTS and not _SEED.fullmatch(_last_part(name))
    ]
    if not mixed:
        return []
    return [
        f"NOT REPLICATES: the runs within the {arm} arm differ in their settings ({_listed(mixed)}), "
        "so their spread is not run-to-run noise alone"
    ]


def _settings_of_one_arm(
    baseline: dict[str, set[str]], candidate: dict[str, set[str]]
) -> list[SettingDifference]:
    """List the settings that only one arm has. Two releases differ by hundreds, which are only counted."""
    off = {"None", "False"}
    only_baseline, only_candidate = (
        sorted(
            name for name in present.keys() - other.keys() - _FINGERPRINTS.keys() if not present[name] <= off
        )
        for present, other in ((baseline, candidate), (candidate, baseline))
    )
    if len(only_baseline) + len(only_candidate) > _MOST_ONE_SIDED:
        return [
            SettingDifference("(settings in one arm only)", str(len(only_baseline)), str(len(only_candidate)))
        ]
    return [SettingDifference(name, _shown(baseline[name]), ABSENT) for name in only_baseline] + [
        SettingDifference(name, ABSENT, _shown(candidate[name])) for name in only_candidate
    ]


@functools.lru_cache(maxsize=8192)
def _is_noise(name: str) -> bool:
    last = _last_part(name)
    return bool(_NOISE.fullmatch(last)) and not any(
        pattern.fullmatch(last) for pattern in _ESSENTIAL.values()
    )


def _last_part(name: str) -> str:
    return name.rpartition(".")[2].replace("-", "_").lower()


def _shown(values: set[str]) -> str:
    return " | ".join(sorted(values))


def _short(value: str) -> str:
    half = _LONGEST_VALUE // 2
    return value if len(value) <= _LONGEST_VALUE else f"{value[:half]}...{value[-half:]}"


def _listed(items: Iterable[str]) -> str:
    named = list(items)
    more = len(named) - _MOST_NAMED
    return "; ".join(named[:_MOST_NAMED]) + (f"; and {more} more" if more > 0 else "")
