"""The metrics on which a launch can be judged, and what each needs of its runs."""

from collections.abc import Mapping

from twinrun.configs.schema import Config
from twinrun.errors import InputError
from twinrun.formats.spec import RunSpec

LOSS, VALIDATION_LOSS = "loss", "validation_loss"
_OF_A_GPU = ("throughput", "memory")
_KNOWN = (LOSS, VALIDATION_LOSS, *_OF_A_GPU)


def declared(config: Config) -> list[str]:
    """The first is the primary one."""
    asked = config.metric if isinstance(config.metric, list) else [config.metric]
    names = list(dict.fromkeys(str(name).lower().replace(" ", "_").replace("-", "_") for name in asked))
    if not names or not set(names) <= set(_KNOWN):
        raise InputError(
            f"metric must be one of {', '.join(_KNOWN)}, or a list of them, not {config.metric}."
        )
    return names


def check(names: list[str], run: RunSpec, settings: Mapping[str, str]) -> None:
    """Refuse, before training, a metric that this arm would not measure."""
    for name in (name for name in names if name in _OF_A_GPU and run.device != "cuda"):
        raise InputError(f"metric={name} needs device=cuda. On a CPU it would say nothing of your job.")
    if VALIDATION_LOSS not in names:
        return
    if run.trainer == "builtin":
        raise InputError(f"metric={VALIDATION_LOSS} needs trainer=megatron or shrink=true.")
    interval = int(settings["eval_interval"]) if settings.get("eval_interval", "").isdecimal() else 0
    if settings.get("eval_iters") == "0" or not interval or run.last_step % interval:
        raise InputError(
            f"metric={VALIDATION_LOSS} needs an evaluation at the last step, {run.last_step}. Add "
            "+flags.eval-iters=N, and a +flags.eval-interval that divides the number of steps."
        )
