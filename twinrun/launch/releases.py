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
    elif (info := Path(code.path).expanduser() / "megatron/core/package_info.py").is_file():
        numbers = re.findall(
            r"^(?:MAJOR|MINOR|PATCH) = (\d+)", info.read_text(errors="replace"), re.MULTILINE
        )
        # The main branch kept the number 0.16.0 for a while after that release had left it.
        if numbers and tuple(map(int, numbers[:2])) < _OLDEST[:2]:
            raise InputError(
                f"{code.path} is megatron-core {'.'.join(numbers)}, which is too old: twinrun supports "
                f"{_SUPPORTED}."
            )
