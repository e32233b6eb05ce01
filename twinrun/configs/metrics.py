"""The metrics on which a launch can be judged."""

from twinrun.configs.schema import Config
from twinrun.errors import InputError

LOSS, VALIDATION_LOSS = "loss", "validation_loss"
OF_A_GPU = ("throughput", "memory")
_KNOWN = (LOSS, VALIDATION_LOSS, *OF_A_GPU)


def declared(config: Config) -> list[str]:
    """Return the metrics that the config asks for, with the primary one first."""
    asked = config.metric if isinstance(config.metric, list) else [config.metric]
    names = list(dict.fromkeys(str(name).lower().replace(" ", "_").replace("-", "_") for name in asked))
    if not names or not set(names) <= set(_KNOWN):
        raise InputError(
            f"metric must be one of {', '.join(_KNOWN)}, or a list of them, not {config.metric}."
        )
    return names
