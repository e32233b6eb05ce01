"""What twinrun could not act on, or would cancel in silence, under `trainer=torchtitan`."""

import re
from collections.abc import Sequence

from twinrun.configs.schema import Config
from twinrun.errors import InputError
from twinrun.formats.spec import Device, Settings
from twinrun.frameworks.commands import megatrons_keys

_OWN_OPTIONS = {
    "debug.seed": "Use seed=N",
    "dump_folder": "Use out=DIR",
    "metrics.log_freq": "Leave it out: every step is logged",
    "checkpoint.enable": "Leave it out",
    "checkpoint.folder": "Use out=DIR",
    "checkpoint.keep_latest_k": "Leave it out",
}
# With any other value a run would not start from the seed checkpoint, or could not resume.
_NEEDED = {
    "checkpoint.initial_load_path": "None",
    "checkpoint.initial_load_model_only": "True",
    "checkpoint.initial_load_in_hf": "False",
    "checkpoint.create_seed_checkpoint": "False",
    "checkpoint.load_only": "False",
    "checkpoint.load_step": "-1",
    "checkpoint.exclude_from_loading": "[]",
}
_DECIDE_THE_DATA = re.compile(r"hf_assets_path|training\.seq_len|dataloader\.(.*\.)?(dataset(_path)?|seed)")
_IDLE_ON_A_CPU = re.compile(
    r"compile\..*|training\.(disable_cuda_graphs|enable_cpu_offload)|parallelism\.enable_fsdp_symm_mem"
    r"|.*\.inner_attention\.(block_size|kernel_options).*"
)


def check_keys(config: Config) -> None:
    for what in [*megatrons_keys(config), *["trainer.command"] * bool(config.trainer.command)]:
        raise InputError(
            f"trainer=torchtitan cannot act on {what}. Give torchtitan's own overrides, as in "
            "+args=[--training.seq_len,512] or +arm.args=[--parallelism.tensor_parallel_degree,2]."
        )


def options(words: Sequence[str]) -> set[str]:
    """Return the options' names as in the settings.

    The parser takes `-` for `_`, and `no-` to switch one off.
    """
    typed = (word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--"))
    return {name.replace(".no_", ".") for name in typed}


def check_words(words: Sequence[str]) -> None:
    for name in sorted(options(words) & _OWN_OPTIONS.keys()):
        raise InputError(f"twinrun sets --{name} itself. {_OWN_OPTIONS[name]}.")


def check_settings(settings: Settings) -> None:
    for name, needed in _NEEDED.items():
        if settings.get(name, needed) != needed:
            raise InputError(
                f"Runs start from twinrun's seed checkpoint and resume from their own, so {name} must be "
                f"{needed}, not {settings[name]}."
            )
    if settings["comm.mode"] in ("fake_backend", "local_tensor"):
        raise InputError(f"comm.mode={settings['comm.mode']} does not really train. Leave it out.")


def check_pair(baseline: Settings, candidate: Settings, device: Device, *, must_match: bool) -> None:
    for name in sorted(baseline.keys() | candidate.keys()):
        if (ours := baseline.get(name)) == (theirs := candidate.get(name)):
            continue
        differ = f"The arms differ in {name} ({ours} and {theirs})"
        if must_match and _DECIDE_THE_DATA.fullmatch(name):
            raise InputError(
                f"{differ}, so they would not see the same data. Set it for both arms, or add ablation=true."
            )
        if must_match and "param_init" in name and ours and theirs:
            raise InputError(f"{differ}, and their one seed checkpoint would cancel that. Add ablation=true.")
        if device == "cpu" and _IDLE_ON_A_CPU.fullmatch(name):
            raise InputError(f"{differ}, which has no effect on a CPU. That change needs device=cuda.")
