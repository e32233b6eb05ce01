"""The outcome of a simple shell test, if the script's own variables decide it."""

import fnmatch
import operator
import re

from twinrun.frameworks.megatron.recipe.shell_variables import BLANKS, Variables
from twinrun.frameworks.megatron.recipe.shell_words import forget_changed, tokens_of, word_of, words_of
from twinrun.frameworks.megatron.recipe.unknowns import UNKNOWN

Outcome = bool | None
"""Whether a statement succeeds. None if only running it would tell."""

_NUMBER_TESTS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def outcome_of(test: str, variables: Variables) -> Outcome:
    """Evaluate a shell test, given with its brackets."""
    if test.startswith("(("):
        forget_changed(test, variables)
        return None
    if not test.startswith("[["):
        return holds(words_of(test[1:-1], variables))
    marked = "".join("\1" if token in (*BLANKS, "\\\n") else token for token in tokens_of(test[2:-2]))
    operands = [operand for operand in marked.split("\1") if operand]
    if len(operands) == 3 and operands[1] in ("=", "==", "!="):
        is_equal = matches(word_of(operands[0], variables), operands[2], variables)
        return None if is_equal is None else is_equal != (operands[1] == "!=")
    return holds([word_of(operand, variables) for operand in operands])


def matches(word: str, written_pattern: str, variables: Variables) -> Outcome:
    """Tell whether a word matches a shell pattern, or return None if that is unknown."""
    if written_pattern == "*":
        return True
    pattern = word_of(written_pattern, variables)
    may_quote_a_star = re.search(r"[*?]", pattern) and re.search(r"[\"'\\]", written_pattern)
    if UNKNOWN.search(word + pattern) or re.search(r"[\[(]", pattern) or may_quote_a_star:
        return None
    return fnmatch.fnmatchcase(word, pattern)


def holds(operands: list[str]) -> Outcome:
    """Evaluate the operands of `test`, or return None if the result is unknown."""
    if any(UNKNOWN.search(word) for word in operands):
        return None
    match operands:
        case [] | [_]:
            return any(operands)
        case ["-z" | "-n" as check, word]:
            return (word == "") == (check == "-z")
        case [left, "=" | "==" | "!=" as check, right]:
            return (left == right) != (check == "!=")
        case [left, check, right] if check in _NUMBER_TESTS:
            if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", number) for number in (left, right)):
                return bool(_NUMBER_TESTS[check](int(left), int(right)))
    return None
