"""Which versions of Megatron twinrun runs."""

import re
from pathlib import Path

from twinrun.configs.schema import Code
from twinrun.errors import InputError

_OLDEST, _SUPPORTED = (0, 16, 1), "0.16.1 to 0.21.0"
_FIRST_WITH_A_TRAINING_LOOP = (0, 17)


def check(code: Code) -> None:
    if code.path is None:
        version = tuple(map(int, re.findall(r"\d+", code.release or "")[:3]))
        if version and version < _OLDEST:
            raise InputError(f"megatron-core {code.release} is too old: twinrun supports {_SUPPORTED}.")
        if version and version < _FIRST_WITH_A_TRAINING_LOOP:
            raise InputError(
                f"The package of megatron-core {code.release} has no training loop. Check out the tag "
                f"core_v{code.release} of Megatron-LM, and name it with code.path=DIR."
            )
    else:
        info = _text(Path(code.path).expanduser() / "megatron/core/package_info.py")
        numbers = re.findall(r"^(?:MAJOR|MINOR|PATCH) = (\d+)", info, re.MULTILINE)
        # The main branch kept the number 0.16.0 for a while after that release had left it.
        if numbers and tuple(map(int, numbers[:2])) < _OLDEST[:2]:
            raise InputError(
                f"{code.path} is megatron-core {'.'.join(numbers)}, which is too old: twinrun supports "
                f"{_SUPPORTED}."
            )


def counts_a_token_more(code: Path) -> bool:
    """Tell whether this Megatron's null tokenizer has one token more than `vocab-size`.

    Before 0.18, the null tokenizer adds its end-of-document token to the size that it is given.
    """
    return "_vocab_size_without_eod" in _text(
        code / "megatron/core/tokenizers/text/libraries/null_tokenizer.py"
    )


def has_one_kind_of_newton_schulz(code: Path) -> bool:
    """Tell whether this Megatron has Muon and no flag for its coefficients, as 0.16 does."""
    flags = _text(code / "megatron/training/arguments.py")
    return "--muon-num-ns-steps" in flags and "--muon-coefficient-type" not in flags


def _text(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="replace") if file.is_file() else ""
