"""Expand a shell script's words from the variables that the script itself sets. Nothing is executed."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from twinrun.errors import InputError
from twinrun.frameworks.megatron.recipe.shell_variables import (
    ARGUMENTS,
    BLANKS,
    MOST_CHARACTERS,
    Variables,
    either_words,
)
from twinrun.frameworks.megatron.recipe.unknowns import UNKNOWN, unknown

_ANYWHERE = r"\0[^\0]*\0|\\.|`(?:\\.|[^`\\])*`|\$[({\[]|\$(?:[A-Za-z_]\w*|[\d@*#?$!-])|\""
_IN_QUOTES = re.compile(rf'{_ANYWHERE}|[^\0\\`$"]+|.', re.DOTALL)
_BARE = re.compile(rf"{_ANYWHERE}|\$'(?:\\.|[^'\\])*'|'[^']*'|\$(?=\")|[<>]\(|[\w/-]+|.", re.DOTALL)
_CLOSERS = {'"': '"', "(": ")", "$(": ")", "<(": ")", ">(": ")", "${": "}", "$[": "]"}
_PARAMETER = re.compile(r"(\w+|[@*])(?:\[([@*]|0|[1-9]\d{0,5})\])?(?:(:?[-=+?])(.*))?", re.DOTALL)
_BRACES = re.compile(r"\{[^{},]*(,|\.\.)[^{}]*\}")
# Megatron's layer patterns and layouts have stars too, and match no file.
_LAYERS = re.compile(r"(?=.*[A-Z\d])[A-Ztm\d*|/+,()\[\]-]+")
_CHANGED = re.compile(
    r"(?<!\w)([A-Za-z_]\w*)(?:\[[^][]*\])?\s*+(?:(?:[-+*/%&|^]|<<|>>)?=(?!=)|\+\+|--)|(?:\+\+|--)\s*([A-Za-z_]\w*)"
)


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _quotient,
    ast.Mod: lambda a, b: a - b * _quotient(a, b),
}


class _Piece(NamedTuple):
    text: str
    is_quoted: bool


def words_of(source: str, variables: Variables) -> list[str]:
    """Expand and split text as the shell does for a command's arguments or an array's items."""
    words: list[list[_Piece]] = [[]]
    for piece in _within_length_limit(_pieces(source, variables, splits=True)):
        for part in [piece.text] if piece.is_quoted else re.findall(r"\0[^\0]*\0|\s|[^\0\s]+", piece.text):
            if piece.is_quoted or part not in BLANKS:
                words[-1].append(_Piece(part, piece.is_quoted))
            elif words[-1]:
                words.append([])
    return [_join_word(word) for word in words if word]


def word_of(source: str, variables: Variables) -> str:
    """Expand text as the shell does for an assignment's value, which is never split."""
    return "".join(piece.text for piece in _within_length_limit(_pieces(source, variables, splits=False)))


def forget_changed(arithmetic: str, variables: Variables) -> None:
    """Make each variable that an arithmetic expression assigns to unknown."""
    for found in _CHANGED.finditer(arithmetic):
        variables.forget(found[1] or found[2])


def tokens_of(source: str, *, is_quoted: bool = False) -> Iterator[str]:
    """Split shell text into tokens. A quoted string and a bracketed expansion are one each."""
    position = 0
    while position < len(source):
        end = _token_end(source, position, is_quoted)
        yield source[position:end]
        position = end


def _token_end(source: str, start: int, is_quoted: bool, *, nests: bool = False) -> int:
    found = (_IN_QUOTES if is_quoted else _BARE).match(source, start)
    assert found is not None
    opener, end = found[0], found.end()
    if opener not in _CLOSERS or (opener == "(" and not nests):
        return end
    while end < len(source):
        if source[end] == _CLOSERS[opener]:
            return end + 1
        end = _token_end(source, end, opener == '"', nests=_CLOSERS[opener] == ")")
    raise InputError(f"A {opener} is never closed.")


def _pieces(source: str, variables: Variables, *, splits: bool, is_quoted: bool = False) -> Iterator[_Piece]:
    previous = " "
    for token in tokens_of(source, is_quoted=is_quoted):
        if token == "\\\n":
            continue
        if token[0] == '"':
            if not re.fullmatch(r'"\$(@|\{@\}|\{\w+\[@\]\})"', token):
                yield _Piece("", True)
            yield from _pieces(token[1:-1], variables, splits=splits, is_quoted=True)
        elif token[0] == "\\":
            yield _Piece(token if is_quoted and token[1:] not in '$`"\\' else token[1:], True)
        elif token[0] == "'" and not is_quoted:
            yield _Piece(token[1:-1], True)
        elif token.startswith("$(("):
            yield _Piece(_evaluate_arithmetic(token, variables), True)
        elif re.match(r"(`|\$\()\s*#[^\n]*$", token):
            yield _Piece("", is_quoted)
        elif re.match(r"`|\$[('\[]", token) or (not is_quoted and token.startswith(("<(", ">("))):
            yield _Piece(unknown(token), True)
        elif token[0] == "$" and len(token) > 1:
            yield from _expand_parameter(token, variables, splits, is_quoted)
        elif token == "~" and not is_quoted and previous in BLANKS:
            yield _Piece(unknown("~"), True)
        else:
            yield _Piece(token, is_quoted)
        previous = token


def _expand_parameter(token: str, variables: Variables, splits: bool, is_quoted: bool) -> Iterator[_Piece]:
    inside = token[2:-1] if token[1] == "{" else token[1:]
    found = _PARAMETER.fullmatch(inside)
    if found is None or (splits and not is_quoted and variables.values["IFS"] not in ([BLANKS], [])):
        yield _Piece(variables.stand_in(re.split(r"\W", inside)[0], token), True)
        return
    name, index, modifier, other = found.groups(default="")
    items = _items(name, index, variables)
    is_set = bool(items) and (items != [""] or not modifier.startswith(":"))
    if "+" in modifier and (items is None or UNKNOWN.fullmatch("".join(items).removeprefix("--"))):
        yield _Piece(" ".join(either_words(name, [], words_of(other, variables))), is_quoted)
        return
    if modifier[-1:] == "=" and not is_set:
        variables.set(name, items := [word_of(other, variables)])
    elif modifier[-1:] == ("+" if is_set else "-"):
        yield from _pieces(other, variables, splits=splits, is_quoted=is_quoted)
        return
    if "+" in modifier:
        return
    for position, item in enumerate([unknown(f"${name}")] if items is None else items):
        if position:
            yield _Piece(" ", is_quoted and "*" in (name, index))
        yield _Piece(item, is_quoted)


def _items(name: str, index: str, variables: Variables) -> list[str] | None:
    if name == "0":
        return [unknown("$0")]
    is_argument = name.isdecimal() or name in ("@", "*")
    items = variables.get(ARGUMENTS if is_argument else name)
    if items is None or {name, index} & {"@", "*"}:
        return items
    position = int(name[:6]) - 1 if is_argument else int(index or 0)
    # An unknown item may be any number of items.
    found = items[position:][:1]
    if any(map(UNKNOWN.search, items[:position])) or (is_argument and "".join(found).startswith("\0$@")):
        return [unknown(f"${name}")]
    return found


def _join_word(pieces: list[_Piece]) -> str:
    word = "".join(piece.text for piece in pieces)
    bare = UNKNOWN.sub("", "".join(piece.text for piece in pieces if not piece.is_quoted))
    is_glob = re.search(r"[*?]|\[[^][]+\]", bare) and not _LAYERS.fullmatch(word.strip("'\""))
    return unknown(word) if is_glob or _BRACES.search(bare) else word


def _evaluate_arithmetic(token: str, variables: Variables) -> str:
    def evaluated(node: ast.expr) -> int:
        if isinstance(node, ast.Constant) and type(node.value) is int:
            value = node.value
        elif isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
            value = _ARITHMETIC[type(node.op)](evaluated(node.left), evaluated(node.right))
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            value = -evaluated(node.operand)
        else:
            raise ValueError("not plain integer arithmetic")
        if abs(value) >= 1 << 63:
            raise OverflowError
        return value

    def value_of(name: re.Match[str]) -> str:
        return name[0] if name[0][0] == "\0" else f"({word_of(f'${name[0]}', variables)})"

    written = word_of(f'"{token[3:-2]}"', variables)
    forget_changed(UNKNOWN.sub("0", written), variables)
    expression = re.sub(r"\0[^\0]*\0|\b[A-Za-z_]\w*", value_of, written)
    if missing := UNKNOWN.search(expression):
        return missing[0]
    try:
        if re.fullmatch(r"[\d\s()*/%+-]+", expression):
            return str(evaluated(ast.parse(" ".join(expression.split()), mode="eval").body))
    except (SyntaxError, ValueError, ArithmeticError, RecursionError, MemoryError):
        pass
    return unknown(token)


def _within_length_limit(pieces: Iterator[_Piece]) -> Iterator[_Piece]:
    length = 0
    for piece in pieces:
        length += len(piece.text)
        if length > MOST_CHARACTERS:
            raise InputError(f"A value in the script grows past {MOST_CHARACTERS:,} characters.")
        yield piece
