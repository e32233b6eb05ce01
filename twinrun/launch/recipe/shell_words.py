"""Expand a shell script's words from the variables that the script itself sets. Nothing is executed."""

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tree_sitter import Node

from twinrun.errors import InputError

UNKNOWN = re.compile("\0([^\0]*)\0")
"""Stands in a word for a part whose value only running the script would tell, and holds that part's name."""
MOST_CHARACTERS = 1 << 20

# Between the words that an expansion splits into.
_BREAK = "\x01"
_EXPANSION = re.compile(r"\$\{(\w+|[@*])(?:\[([@*]|\d+)\])?(?:(:?[-=+?])(.*))?\}", re.DOTALL)
_ARITHMETIC: dict[type, Callable[[Any, Any], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: int(a / b),
    ast.Mod: operator.mod,
}


def unknown(name: str) -> str:
    return f"\0{'_'.join(name.split())}\0"


def text_of(node: Node) -> str:
    return (node.text or b"").decode()


@dataclass
class Variables:
    values: dict[str, list[str]] = field(default_factory=dict)
    """A plain variable is a list of one."""

    def words(self, node: Node) -> list[str]:
        """As arguments of a command."""
        split = self._expand(node, splits=True).split(_BREAK)
        return [word for word in split if word]

    def word(self, node: Node) -> str:
        """As the value of an assignment, which is never split."""
        return self._expand(node, splits=False).replace(_BREAK, " ")

    def _expand(self, node: Node, *, splits: bool) -> str:
        match node.type:
            case "raw_string":
                return text_of(node)[1:-1]
            case "string":
                return self._quoted(node)
            case "concatenation" | "command_name":
                return _bounded("".join(self._expand(part, splits=splits) for part in node.children))
            case "simple_expansion" | "expansion":
                value = self._substituted(node)
                return re.sub(r"\s+", _BREAK, value) if splits else value
            case "arithmetic_expansion":
                return self._computed(node)
            case "command_substitution" | "process_substitution":
                return unknown(text_of(node))
        return re.sub(r"\\(.)", r"\1", text_of(node).replace("\\\n", ""))

    def _quoted(self, node: Node) -> str:
        raw, parts, position = node.text or b"", [], 1
        for child in node.named_children:
            if child.type != "string_content":
                # The parser counts the blanks before an expansion as part of it.
                blanks = len(text_of(child)) - len(text_of(child).lstrip())
                parts.append(_unescaped(raw[position : child.start_byte - node.start_byte + blanks]))
                parts.append(self._expand(child, splits=False))
                position = child.end_byte - node.start_byte
        return _bounded("".join(parts) + _unescaped(raw[position:-1]))

    def _substituted(self, node: Node) -> str:
        written = text_of(node).strip()
        found = _EXPANSION.fullmatch(written if node.type == "expansion" else f"${{{written[1:]}}}")
        if found is None:
            return unknown(written)
        name, index, modifier, _ = found.groups()
        items = self.values.get(name)
        value = (
            None
            if items is None
            else _BREAK.join(items if index in ("@", "*") else items[int(index or 0) :][:1])
        )
        is_set = value is not None and (value != "" or not (modifier or "").startswith(":"))
        other = " ".join(self.word(part) for part in node.named_children[1:])
        if modifier in ("+", ":+"):
            return other if is_set else ""
        if modifier in ("-", ":-", "=", ":=") and not is_set:
            if "=" in modifier:
                self.values[name] = [other]
            return other
        return unknown(f"${name}") if value is None else value

    def _computed(self, node: Node) -> str:
        def value_of(name: re.Match[str]) -> str:
            return (self.values.get(name[1]) or [unknown(f"${name[1]}")])[0]

        written = text_of(node).strip()
        expression = re.sub(r"\$?\{?([A-Za-z_]\w*)\}?", value_of, written.removeprefix("$"))
        if missing := UNKNOWN.search(expression):
            return missing[0]
        try:
            return str(_evaluated(ast.parse(expression, mode="eval").body))
        except (SyntaxError, ValueError, ArithmeticError, RecursionError, MemoryError):
            return unknown(written)


def _evaluated(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return node.value
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        return _ARITHMETIC[type(node.op)](_evaluated(node.left), _evaluated(node.right))
    raise ValueError("not plain integer arithmetic")


def _unescaped(quoted: bytes) -> str:
    return re.sub(r'\\([$`"\\])|\\\n', lambda escape: escape[1] or "", quoted.decode())


def _bounded(word: str) -> str:
    if len(word) > MOST_CHARACTERS:
        raise InputError(f"A value in the script grows past {MOST_CHARACTERS:,} characters.")
    return word
