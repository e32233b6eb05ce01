"""Find the training command in a job script, by reading it and never by running it."""

import fnmatch
import operator
import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from twinrun.errors import InputError
from twinrun.launch.recipe.shell_words import MOST_CHARACTERS, UNKNOWN, Variables, text_of, unknown

_ONLY_PRINT = ("echo", "printf", "cat", "cp", "ls")
_MAY_NOT_RUN = ("for_statement", "c_style_for_statement", "while_statement")
_TEXT_TESTS: dict[str, Callable[[Any, Any], bool]] = {"=": operator.eq, "==": operator.eq, "!=": operator.ne}
_NUMBER_TESTS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_MOST_QUOTINGS = 4


@dataclass(frozen=True)
class JobScript:
    script: str | None
    """The Python file that it trains with. None for a file that holds only flags."""
    words: list[str]
    """That script's arguments."""
    exported: dict[str, str]


def read_job_script(text: str) -> JobScript:
    root = Parser(Language(tree_sitter_bash.language())).parse(text.encode()).root_node
    reader = _Reader()
    try:
        reader.read(root, is_sure=True)
    except RecursionError:
        raise InputError("The script nests too deeply to read.") from None
    exported = {name: " ".join(reader.variables.values[name]) for name in reader.exported}
    calls = {line: call for line, words in reader.commands if (call := _training_call(words))}
    stray = [(line, words) for line, words in reader.commands if words[0].startswith("--")]
    if not calls and stray:
        return JobScript(None, [word for _, words in stray for word in words], exported)
    if stray:
        raise InputError(
            f"Line {stray[0][0]} begins with {stray[0][1][0]}, outside any command. The line before it "
            "needs a backslash at its very end, with no blank or comment after it."
        )
    if not calls:
        raise InputError(
            "No command gives a .py script any flags. Name a job script, or a file of Megatron flags."
        )
    if len({tuple(call) for call in calls.values()}) > 1:
        raise InputError(
            f"Lines {', '.join(map(str, calls))} run scripts with different flags. Keep one, in a copy."
        )
    script, *words = next(iter(calls.values()))
    return JobScript(script, words, exported)


class _Reader:
    def __init__(self) -> None:
        self.variables = Variables()
        self.exported: dict[str, None] = {}
        self.commands: list[tuple[int, list[str]]] = []

    def read(self, node: Node, *, is_sure: bool) -> None:
        """`is_sure` is false in code that may or may not run."""
        if node.is_error or node.is_missing:
            raise InputError(f"Line {node.start_point.row + 1} is not shell syntax that twinrun can read.")
        match node.type:
            case "variable_assignment":
                self._assign(node, is_sure)
            case "declaration_command":
                self._declare(node, is_sure)
            case "command":
                self._command(node, is_sure)
            case "if_statement" | "elif_clause":
                self._branch(node, [each for each in node.children if each.type.endswith("_clause")], is_sure)
            case "case_statement":
                self._choose(node, is_sure)
            case "list":
                self._chain(node, is_sure)
            case "redirected_statement":
                self._redirected(node, is_sure)
            case _:
                if variable := node.child_by_field_name("variable"):
                    self.variables.values[text_of(variable)] = [unknown(f"${text_of(variable)}")]
                self._read_all(node.named_children, is_sure and node.type not in _MAY_NOT_RUN)

    def _read_all(self, nodes: Iterable[Node], is_sure: bool) -> None:
        for node in nodes:
            self.read(node, is_sure=is_sure)

    def _assign(self, node: Node, is_sure: bool) -> str:
        name, value = text_of(node.children[0]), node.child_by_field_name("value")
        if value is not None and value.type == "array":
            elements = (each for each in value.named_children if each.type != "comment")
            items = [word for element in elements for word in self.variables.words(element)]
        else:
            items = ["" if value is None else self.variables.word(value)]
        before = self.variables.values.get(name, [])
        if node.children[1].type == "+=":
            is_array = value is not None and value.type == "array"
            items = before + items if is_array else ["".join(before[:1] + items), *before[1:]]
        if sum(map(len, items)) + len(items) > MOST_CHARACTERS:
            raise InputError(f"${name} grows past {MOST_CHARACTERS:,} characters.")
        if not is_sure and items != before:
            items = _in_doubt(name, before, items)
        self.variables.values[name] = items
        return name

    def _declare(self, node: Node, is_sure: bool) -> None:
        for part in node.named_children:
            name = self._assign(part, is_sure) if part.type == "variable_assignment" else text_of(part)
            if node.children[0].type == "export" and name in self.variables.values:
                self.exported[name] = None

    def _command(self, node: Node, is_sure: bool) -> None:
        assignments = [part for part in node.named_children if part.type == "variable_assignment"]
        parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        words = [word for part in parts for word in self.variables.words(part)]
        if words and words[0] not in _ONLY_PRINT:
            self.commands.append((node.start_point.row + 1, words))
            for assignment in assignments if _training_call(words) else ():
                self.exported[self._assign(assignment, is_sure)] = None

    def _redirected(self, node: Node, is_sure: bool) -> None:
        count = len(self.commands)
        self._read_all(node.children_by_field_name("body"), is_sure)
        # The parser hands a redirection the arguments that follow it.
        for redirect in node.children_by_field_name("redirect") if len(self.commands) > count else ():
            for part in redirect.children_by_field_name("destination")[1:]:
                self.commands[-1][1].extend(self.variables.words(part))

    def _branch(self, node: Node, alternatives: list[Node], is_sure: bool) -> None:
        statements = [each for each in node.named_children if not each.type.endswith("_clause")]
        holds = True if node.type == "else_clause" else self._holds(statements.pop(0))
        if holds is not False:
            self._read_all(statements, is_sure and holds is True)
        if holds is not True and alternatives:
            self._branch(alternatives[0], alternatives[1:], is_sure and holds is False)

    def _choose(self, node: Node, is_sure: bool) -> None:
        chosen = self.variables.word(node.named_children[0])
        items = [each for each in node.named_children if each.type == "case_item"]
        if UNKNOWN.search(chosen):
            self._read_all(items, is_sure=False)
            return
        for item in items:
            patterns = map(self.variables.word, item.children_by_field_name("value"))
            if any(fnmatch.fnmatchcase(chosen, pattern) for pattern in patterns):
                self.read(item, is_sure=is_sure)
                return

    def _chain(self, node: Node, is_sure: bool) -> None:
        first, last = node.named_children[0], node.named_children[-1]
        self.read(first, is_sure=is_sure)
        holds = self._holds(first)
        runs = None if holds is None else holds == any(each.type == "&&" for each in node.children)
        if runs is not False:
            self.read(last, is_sure=is_sure and runs is True)

    def _holds(self, test: Node) -> bool | None:
        """The outcome of a simple `[ ... ]`, if the script's own variables decide it."""
        if test.type == "list":
            outcomes = {self._holds(part) for part in test.named_children}
            decisive = any(each.type == "||" for each in test.children)
            return decisive if decisive in outcomes else None if None in outcomes else not decisive
        if test.type != "test_command" or len(test.named_children) != 1:
            return None
        parts = test.named_children[0].children
        if any(part.type.endswith("_expression") for part in parts):
            return None
        words = [self.variables.word(part) for part in parts]
        if any(UNKNOWN.search(word) or "*" in word for word in words):
            return None
        match words:
            case ["-z" | "-n" as check, word]:
                return (word == "") == (check == "-z")
            case [left, check, right] if check in _TEXT_TESTS:
                return _TEXT_TESTS[check](left, right)
            case [left, check, right] if check in _NUMBER_TESTS and left.isdecimal() and right.isdecimal():
                return bool(_NUMBER_TESTS[check](float(left), float(right)))
        return None


def _in_doubt(name: str, before: list[str], after: list[str]) -> list[str]:
    """The value after an assignment that may not have run. Flags that were only added to are kept."""
    doubt, earlier = unknown(f"${name}"), " ".join(before)
    if "--" not in earlier or not " ".join(after).startswith(earlier):
        return [doubt]
    # As the start of a flag, so that it is not taken for the value of the one before.
    return [*before, f"--{doubt}"] if len(after) > 1 else [f"{earlier} --{doubt}"]


def _training_call(words: list[str], quotings: int = 0) -> list[str] | None:
    """A `.py` script and all that follows it, also inside `bash -c "..."` or `eval`."""
    for index, word in enumerate(words):
        if word.endswith(".py") and not word.startswith("-") and _has_flags(words[index + 1 :]):
            return words[index:]
    for word in words if quotings < _MOST_QUOTINGS else ():
        if ".py" in word and "--" in word and (call := _training_call(_first_command(word), quotings + 1)):
            return call
    return None


def _has_flags(words: list[str]) -> bool:
    return any(word.startswith("--") for word in words)


def _first_command(line: str) -> list[str]:
    """The words of a quoted command line, up to where its Python script's arguments end."""
    lexer = shlex.shlex(re.sub(r"\\\n|(?<=\s)[12](?=>)", " ", line), posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    words: list[str] = []
    try:
        for word in lexer:
            if set(word) <= set(lexer.punctuation_chars) and word and any(".py" in each for each in words):
                break
            words.append(word)
    except ValueError as error:
        raise InputError(f"A quoted command in the script cannot be read: {error}.") from None
    return words
