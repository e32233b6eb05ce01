"""A last pass over data that is about to be shared, in a report or on W&B."""

import os
from typing import Any

from twinrun.secrets import HIDDEN, is_secret, scrub

# A shorter value could be an ordinary word or number, and hiding it would garble the rest.
_SHORTEST_SECRET = 12


def redacted(content: Any) -> Any:
    """The same JSON data, less what looks like a secret and the values of the environment's own secrets."""
    secrets = [
        value
        for name, value in os.environ.items()
        # PWD is a folder, and a name like GOOGLE_APPLICATION_CREDENTIALS points to a file.
        if is_secret(name) and len(value) >= _SHORTEST_SECRET and not os.path.exists(value)  # noqa: PTH110
    ]

    def clean(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: clean(value) for key, value in item.items()}
        if isinstance(item, list):
            return [clean(value) for value in item]
        if isinstance(item, str):
            for secret in secrets:
                item = item.replace(secret, HIDDEN)
            return scrub(item)
        return item

    return clean(content)
