"""Keeps keys, tokens and passwords out of all that twinrun prints or stores."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Mapping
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
_TOKEN = r"\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|wandb_v1_\w{20,}|nvapi-[\w-]{20,}|AKIA[A-Z0-9]{16})"
# Looking for these first is a hundred times faster.
_TOKEN_STARTS = (b"hf_", b"ghp_", b"gho_", b"ghu_", b"ghs_", b"ghr_", b"wandb_v1_", b"nvapi-", b"AKIA")
_KNOWN_SHAPE = re.compile(rf"{_TOKEN}|(?<=Bearer )[\w.~+/=-]+")
# The scheme of an Authorization header, which is followed by the secret itself.
_AFTER_A_SCHEME = re.compile(
    r"""(authorization["']?\s?[=:]\s*(?:basic|bearer|token|negotiate|ntlm|api-?key) +)[^\s'"]+"""
    r"""|(authorization\s?[=:]\s*(?:digest|oauth|aws4-[\w-]+) +).+""",
    re.IGNORECASE,
)
# Megatron prints its arguments with dots between name and value.
_NAME_BEFORE_VALUE = re.compile(
    r"""(?<![\w-])(?:([\w-]++)(?:["']?\s?[=:]\s*+| \.{4,}+ )|(--[\w-]++)["']?,? (?!--))"""
)
_VALUE = re.compile(r"""'[^']*'|"[^"]*"|[^\s,;&'"}\])]+""")


@functools.lru_cache(maxsize=4096)
def is_secret(name: str) -> bool:
    """Whether a flag, config key or environment variable with this name holds a secret."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    padded = f"_{'_'.join(words)}_"
    return bool(_SECRET_NAME.search(padded)) and not _HARMLESS_NAME.search(padded)


def scrub(text: str) -> str:
    """Hide the secrets inside a value: a URL's login, `token=...`, `--api-key ...`, a well-known shape."""
    text = _AFTER_A_SCHEME.sub(rf"\1\2{HIDDEN}", text)
    text = _KNOWN_SHAPE.sub(HIDDEN, _URL_LOGIN.sub(HIDDEN, text))
    parts, kept_from = [], 0
    for name in _NAME_BEFORE_VALUE.finditer(text):
        if name.start() < kept_from or not is_secret(name[1] or name[2]):
            continue
        if value := _VALUE.match(text, name.end()):
            parts += [text[kept_from : value.start()], HIDDEN]
            kept_from = value.end()
    return "".join(parts) + text[kept_from:]


# Hundreds of runs can share a thousand settings each.
_scrub_setting = functools.lru_cache(maxsize=8192)(scrub)


def without_secrets(settings: Mapping[str, str]) -> dict[str, str]:
    """Leave out the settings that are secrets, and scrub the rest."""
    return {name: _scrub_setting(value) for name, value in settings.items() if not is_secret(name)}


def exported_secrets() -> list[str]:
    """Return the values of the environment's own secrets, the longest first."""
    secrets = [
        line
        for name, value in os.environ.items()
        # PWD is a folder, and a name like GOOGLE_APPLICATION_CREDENTIALS points to a file.
        if is_secret(name) and not os.path.exists(value)  # noqa: PTH110
        # A log is read a line at a time, and a private key has many.
        for line in value.splitlines()
        if len(line) >= _SHORTEST_SECRET
    ]
    return sorted(secrets, key=len, reverse=True)


def secret_finder() -> Callable[[bytes], bool]:
    """Return a test of whether a file holds an exported secret, or a token of a well-known shape."""
    secrets = list(map(os.fsencode, exported_secrets()))
    shape = re.compile(_TOKEN.encode())

    def holds_a_secret(content: bytes) -> bool:
        may_hold_a_token = any(start in content for start in _TOKEN_STARTS)
        return any(secret in content for secret in secrets) or bool(
            may_hold_a_token and shape.search(content)
        )

    return holds_a_secret


def redactor() -> Callable[[str], str]:
    """Return a function that scrubs a text, and also hides the environment's own secrets in it."""
    secrets = exported_secrets()

    def hide(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, HIDDEN)
        return scrub(text)

    return hide


def redacted(content: Any) -> Any:
    """JSON data or a dataclass that is about to be shown or shared, without secrets."""
    hide = redactor()

    def clean(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: clean(value) for key, value in item.items()}
        if isinstance(item, list):
            return [value if isinstance(value, float) else clean(value) for value in item]
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            fields = (field.name for field in dataclasses.fields(item))
            return dataclasses.replace(item, **{name: clean(getattr(item, name)) for name in fields})
        return hide(item) if isinstance(item, str) else item

    return clean(content)
