"""A shell script's statements, from tree-sitter.

Its grammar misreads backticks, continued lines, `A=1 B=2`, and some tests and expansions. So it parses a
copy of the same length in which those are plain, and the text of each node comes from the original.
"""

import bisect
import re
from collections.abc import Iterator
from itertools import pairwise

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

_EXPANSION = re.compile(
    rb"""^[ \t]*\#.* | \\. | '[^'"\n]*'  # passed over
    | ( \0[^\0]*\0
      | `(?:\\\n|\\.|[^`\\\n])*`
      | \$\{[^{}'"`\n]*\}
      | \$\(\((?:[^()'"\n]|\([^()\n]*\))*\)\) )""",
    re.MULTILINE | re.VERBOSE,
)
_QUOTED = rb""""[^"\n]*"|'[^'\n]*'"""
_TEST = re.compile(rb"(?<![^\s;!&|(])(\[\[? )((?:%b|[^\"'\n]){1,300}?)(?= \]\]?[\s;&|)])" % _QUOTED)
_ASSIGNMENT = rb"\w+=(?:%b|[^\s;&|()<>'\"\\])*+" % _QUOTED
_ONLY_ASSIGNMENTS = re.compile(
    rb"((?:^|[;)]|\b(?:then|else|do) )[ \t]*+)((?:%b[ \t]++)+%b)(?=[ \t]*[;\n])" % (_ASSIGNMENT, _ASSIGNMENT),
    re.MULTILINE,
)


class Syntax:
    def __init__(self, text: str) -> None:
        self._source = bytearray(f"{text}\n".encode(errors="replace"))
        self._line_ends = [found.start() for found in re.finditer(b"\n", self._source)]
        parser = Parser(Language(tree_sitter_bash.language()))
        plain = bytearray(_EXPANSION.sub(lambda found: _placeholder(found[1]) or found[0], self._source))
        # A backslash at the end of a comment continues nothing.
        for comment in _comments(parser.parse(bytes(plain)).root_node):
            span = slice(comment.start_byte, comment.end_byte)
            plain[span] = self._source[span] = b" " * (comment.end_byte - comment.start_byte)
        joined = re.sub(rb"\\\\|(\s?)\\\n(?=(\s?))", _join_continued_line, plain)
        joined = _TEST.sub(lambda found: found[1] + _placeholder(found[2]), joined)
        self._plain = _ONLY_ASSIGNMENTS.sub(_separate_assignments, joined)
        self.root = parser.parse(self._plain).root_node

    def text(self, first: Node, last: Node | None = None) -> str:
        return self._source[first.start_byte : (last or first).end_byte].decode(errors="replace")

    def line(self, node: Node) -> int:
        return bisect.bisect_left(self._line_ends, node.start_byte) + 1

    def is_one_line(self, parts: list[Node]) -> bool:
        gaps = (self._plain[a.end_byte : b.start_byte] for a, b in pairwise(parts))
        return not any(b"\n" in gap for gap in gaps)

    def first_error(self) -> Node | None:
        node = self.root
        while inner := next((child for child in node.children if child.has_error), None):
            node = inner
        return node if self.root.has_error else None


def _placeholder(text: bytes | None) -> bytes:
    """Return a word of the same length that cannot be taken for a name or a keyword."""
    return b"." * len(text or b"")


def _separate_assignments(found: re.Match[bytes]) -> bytes:
    return found[1] + re.sub(rb"(%b)[ \t]" % _ASSIGNMENT, rb"\1;", found[2])


def _join_continued_line(found: re.Match[bytes]) -> bytes:
    if found[1] is None:
        return found[0]
    return found[1] + (b"  " if found[1] or found[2] else _placeholder(b"\\\n"))


def _comments(root: Node) -> Iterator[Node]:
    waiting = [root]
    while waiting:
        node = waiting.pop()
        waiting += node.children
        if node.type == "comment":
            yield node
