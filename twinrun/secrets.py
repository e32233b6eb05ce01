"""Keeps keys, tokens and passwords out of all that twinrun prints or stores."""

import dataclasses
import functools
import os
import re
import urllib.parse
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
_URL_SIGNATURE = re.compile(
    r"""(?:(?<=[?&;]sig=)|(?<=[?&;]code=)|(?<=[?&;]jwt=))[^\s,;&'"}\])]{8,}""", re.IGNORECASE
)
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
    """Say whether a flag, config key or environment variable with this name holds a secret."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    padded = f"_{'_'.join(words)}_"
    return bool(_SECRET_NAME.search(padded)) and not _HARMLESS_NAME.search(padded)


def scrub(text: str) -> str:
    """Hide the environment's own secrets, a URL's login or signature, `token=...` and the like in a text."""
    return redactor()(text)


def _scrub_by_shape(text: str) -> str:
    text = _URL_SIGNATURE.sub(HIDDEN, text)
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
_scrub_setting = functools.lru_cache(maxsize=8192)(_scrub_by_shape)


def without_secrets(settings: Mapping[str, str]) -> dict[str, str]:
    """Leave out the settings that are secrets, and scrub the rest."""
    secrets = exported_secrets()
    return {
        name: _scrub_setting(_hide(secrets, value)) for name, value in settings.items() if not is_secret(name)
    }


def exported_secrets() -> list[str]:
    """Return the values of the environment's own secrets, also as a URL spells them, the longest first."""
    secrets = {
        spelling
        for name in os.environ
        # PWD is a folder, and a name like GOOGLE_APPLICATION_CREDENTIALS points to a file.
        if is_secret(name) and not os.path.exists(os.environ[name])  # noqa: PTH110
        # A log is read a line at a time, and a private key has many.
        for line in os.environ[name].splitlines()
        if len(line) >= _SHORTEST_SECRET
        for spelling in (line, urllib.parse.quote(os.fsencode(line), safe=""))
    }
    return sorted(secrets, key=len, reverse=True)


def _hide(secrets: list[str], text: str) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return text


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
    """Return `scrub` for many texts, which looks at the environment only once."""
    secrets = exported_secrets()
    return lambda text: _scrub_by_shape(_hide(secrets, text))


def redacted(content: Any) -> Any:
    """Return JSON data or a dataclass without its secrets, for showing or sharing."""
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
