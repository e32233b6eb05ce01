"""Keeps keys, tokens and passwords out of all that twinrun prints or stores."""

import os
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "***"

# A shorter value could be an ordinary word or number, and hiding it would garble the rest.
_SHORTEST_SECRET = 12
_SECRET_NAME = re.compile(
    r"_(pass(word|wd|phrase)?|pwd|auth|authorization|cookie|webhook(_url)?|key|token)_$"
    r"|_(password|passwd|passphrase|secrets?|credentials?|signature|apikey)_"
    r"|_(api|access|private)_keys?_|_(api|access|auth|hf|hub)_token_|(password|authtoken|accesstoken)_$"
)
# In this field most tokens are a vocabulary's, and most keys a dataset's or an attention layer's.
_HARMLESS_NAME = re.compile(
    r"_(per|bos|eos|eod|pad|unk|sep|cls|mask|prefix|suffix|middle|start|end|first|last|next|special)_token_$"
    r"|_(json|text|input|label|data|metric|loss|query|sort)_key_$|_(forward|backward|first|second)_pass_$"
)
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]{1,512}(?=@)")
_KNOWN_SHAPE = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|wandb_v1_\w{20,}|nvapi-[\w-]{20,}|AKIA[A-Z0-9]{16})"
    r"|(?<=Bearer )[\w.~+/=-]+"
)
_NAME_BEFORE_VALUE = re.compile(r"""(?<![\w-])(?:([\w-]++)["']?\s?[=:]\s?|(--[\w-]++)["']?,? (?!--))""")
_VALUE = re.compile(r"""'[^']*'|"[^"]*"|[^\s,;&'"}\])]+""")


def is_secret(name: str) -> bool:
    """Whether a flag, config key or environment variable with this name holds a secret."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    padded = f"_{'_'.join(words)}_"
    return bool(_SECRET_NAME.search(padded)) and not _HARMLESS_NAME.search(padded)


def scrub(text: str) -> str:
    """Hide the secrets inside a value: a URL's login, `token=...`, `--api-key ...`, a well-known shape."""
    text = _KNOWN_SHAPE.sub(HIDDEN, _URL_LOGIN.sub(HIDDEN, text))
    parts, kept_from = [], 0
    for name in _NAME_BEFORE_VALUE.finditer(text):
        if name.start() < kept_from or not is_secret(name[1] or name[2]):
            continue
        if value := _VALUE.match(text, name.end()):
            parts += [text[kept_from : value.start()], HIDDEN]
            kept_from = value.end()
    return "".join(parts) + text[kept_from:]


def without_secrets(settings: Mapping[str, str]) -> dict[str, str]:
    """Leave out the settings that are secrets, and scrub the rest."""
    return {name: scrub(value) for name, value in settings.items() if not is_secret(name)}


def redacted(content: Any) -> Any:
    """JSON data that is about to be shared, scrubbed, and without the environment's own secrets."""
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
