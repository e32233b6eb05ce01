"""Follow a shell script's statements, to learn the words of the commands that it would run.

Where it cannot tell which way the script goes, it follows both and keeps what they agree on. A statement that
it does not follow makes the variables that it may touch unknown, or is refused.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from tree_sitter import Node

from twinrun.errors import InputError
from twinrun.frameworks.megatron.recipe.command_line import has_flags, training_call, variables_in
from twinrun.frameworks.megatron.recipe.shell_conditions import Outcome, holds, matches, outcome_of
from twinrun.frameworks.megatron.recipe.shell_syntax import Syntax
from twinrun.frameworks.megatron.recipe.shell_variables import ARGUMENTS, BLANKS, Variables
from twinrun.frameworks.megatron.recipe.shell_words import forget_changed, word_of, words_of
from twinrun.frameworks.megatron.recipe.unknowns import OTHER_SOURCES, UNKNOWN, unknown

_ONLY_PRINT = ("echo", "printf", "cat", "cp", "ls", "grep", "sed", "pkill", "pgrep", "trap", ":")
_SETS_UP_TOOLS = re.compile(
    r"(activate|bashrc|profile|(conda|mamba|modules|lmod|set_env|setvars)\.sh|init/(ba)?sh)$"
    r"|\b(conda|mamba) shell"
)
_NAME = re.compile(r"[A-Za-z_]\w*")
_MOST_WORK = 30_000_000
_WORK_OF_A_STATEMENT = 200


@dataclass(frozen=True)
class ShellCommand:
    line: int
    words: list[str]
    exported: dict[str, str | None]


@dataclass
class _Scope:
    """A scope is a function call or a loop."""

    left_early: list[Variables] = field(default_factory=list)
    shadowed: dict[str, tuple[list[str] | None, bool | None]] = field(default_factory=dict)


class Reader:
    """A reader follows a script's statements, and collects the commands that it would run."""

    def __init__(self) -> None:
        self.commands: list[ShellCommand] = []
        """Those with flags, or with a Python script."""
        self.unread_files: dict[str, None] = {}
        self._variables = Variables()
        self._is_reached = True
        self._functions: dict[str, tuple[Syntax, Node]] = {}
        self._calls: list[_Scope] = []
        self._loops: list[_Scope] = []
        self._syntax = Syntax("")
        self._quoting_line = 0
        self._after_redirect: dict[int, list[Node]] = {}
        self._work = 0

    def read(self, text: str) -> Outcome:
        syntax = Syntax(text)
        error = syntax.first_error()
        if error is not None and (placeholder := re.search(r"(?m)^[ \t]*(\w+)=[^\s<]*<[^<>(\n]*>", text)):
            raise InputError(f"{placeholder[1]} is set to a <placeholder>. Fill it in. {OTHER_SOURCES}")
        if error is not None:
            raise self._unreadable(self._quoting_line or syntax.line(error))
        return self._statement_in(syntax, syntax.root)

    def _statement_in(self, syntax: Syntax, node: Node) -> Outcome:
        outer, self._syntax = self._syntax, syntax
        outcome = self._statement(node)
        self._syntax = outer
        return outcome

    def _statement(self, node: Node) -> Outcome:
        if not self._is_reached:
            return None
        self._count_work(_WORK_OF_A_STATEMENT)
        parts = node.named_children
        match node.type:
            case "compound_statement" if node.children[0].type == "((":
                forget_changed(self._syntax.text(node), self._variables)
            case "program" | "compound_statement" | "do_group" | "else_clause" | "variable_assignments":
                return self._sequence(parts)
            case "variable_assignment":
                self._variables.set(*self._assignment(node))
                return None if re.search(r"`|\$\(", self._syntax.text(node)) else True
            case "declaration_command":
                self._declare(node)
            case "unset_command":
                self._unset(self._words(node.children[1:]))
            case "command":
                return self._command(node)
            case "test_command":
                return outcome_of(self._syntax.text(node), self._variables)
            case "negated_command":
                outcome = self._statement(parts[0])
                return None if outcome is None else not outcome
            case "list":
                return self._and_or_list(node)
            case "if_statement":
                self._if_statement(node, [child for child in parts if child.type.endswith("_clause")])
            case "case_statement":
                self._case_statement(node)
            case "for_statement" | "c_style_for_statement" | "while_statement":
                self._loop(node)
            case "subshell":
                self._in_subshell(partial(self._sequence, parts))
            case "pipeline":
                for part in parts:
                    self._in_subshell(partial(self._statement, part))
            case "redirected_statement":
                return self._redirected_statement(node)
            case "function_definition":
                self._define(node)
            case "comment":
                pass
            case _:
                raise self._unreadable(self._line(node))
        return None

    def _sequence(self, nodes: Iterable[Node]) -> Outcome:
        outcome: Outcome = None
        for node in nodes:
            following = node.next_sibling
            if following is not None and following.type == "&":
                self._in_subshell(partial(self._statement, node))
                outcome = True
            else:
                outcome = self._statement(node)
        return outcome

    # Which way the script goes

    def _in_subshell(self, follow: Callable[[], object], variables: Variables | None = None) -> None:
        """Call `follow` as in a subshell, which changes nothing in this shell."""
        kept = self._variables, self._is_reached, self._functions, self._calls, self._loops
        self._variables, self._functions = variables or self._copy(), dict(self._functions)
        self._calls, self._loops = [_Scope() for _ in self._calls], []
        follow()
        self._variables, self._is_reached, self._functions, self._calls, self._loops = kept

    def _follow_branches(
        self, takes_first: Outcome, first: Callable[[], object], second: Callable[[], object]
    ) -> None:
        """Follow the branch that is taken. If that is unknown, follow both and merge their variables."""
        if takes_first is not None or not self._is_reached:
            (first if takes_first else second)()
            return
        before = self._copy()
        first()
        ends = [self._variables] if self._is_reached else []
        self._variables, self._is_reached = before, True
        second()
        self._merge_branches(ends)

    def _merge_branches(self, others: list[Variables]) -> None:
        for other in others:
            self._count_work(sum(len(item) + 20 for items in other.values.values() for item in items) // 10)
            self._variables = other.either(self._variables) if self._is_reached else other
            self._is_reached = True

    def _and_or_list(self, node: Node) -> Outcome:
        first, last = node.named_children[0], node.named_children[-1]
        is_and = any(child.type == "&&" for child in node.children)
        outcome = self._statement(first)
        if outcome is not None:
            return self._statement(last) if outcome == is_and else outcome
        outcomes: list[Outcome] = []
        self._follow_branches(None, lambda: outcomes.append(self._statement(last)), lambda: None)
        return not is_and if outcomes == [not is_and] else None

    def _if_statement(self, node: Node, alternatives: list[Node]) -> None:
        if node.type == "else_clause":
            self._statement(node)
            return
        then = next(child.start_byte for child in node.children if child.type == "then")
        parts = [child for child in node.named_children if not child.type.endswith("_clause")]
        self._follow_branches(
            self._sequence(child for child in parts if child.start_byte < then),
            lambda: self._sequence(child for child in parts if child.start_byte > then),
            lambda: self._if_statement(alternatives[0], alternatives[1:]) if alternatives else None,
        )

    def _case_statement(self, node: Node) -> None:
        chosen = self._word(node.named_children[0])

        def choose_among(items: list[Node]) -> None:
            if not items:
                return
            if any(child.type in (";&", ";;&") for child in items[0].children):
                raise self._unreadable(self._line(items[0]))
            patterns = items[0].children_by_field_name("value")
            found = {matches(chosen, self._syntax.text(pattern), self._variables) for pattern in patterns}
            self._follow_branches(
                True if True in found else None if None in found else False,
                lambda: self._sequence(child for child in items[0].named_children if child not in patterns),
                lambda: choose_among(items[1:]),
            )

        choose_among([child for child in node.named_children if child.type == "case_item"])

    def _loop(self, node: Node) -> None:
        """Follow a loop of any number of rounds, by repeating it until one more changes nothing."""
        body, variable = node.child_by_field_name("body"), node.child_by_field_name("variable")
        assert body is not None
        count = len(self.commands)
        while True:
            del self.commands[count:]
            before = self._copy()
            self._loops.append(_Scope())
            if variable is not None:
                name = self._syntax.text(variable)
                self._variables.values[name] = self._words(node.children_by_field_name("value"))
                self._variables.forget(name)
            elif node.type == "c_style_for_statement":
                forget_changed(self._syntax.text(node).partition("))")[0], self._variables)
            self._sequence(child for child in node.named_children[:-1] if node.type == "while_statement")
            ends = [before, self._copy()]
            self._statement(body)
            self._merge_branches([*ends, *self._loops.pop().left_early])
            if self._variables == before:
                return

    def _define(self, node: Node) -> None:
        name, body = self._syntax.text(node.named_children[0]), node.child_by_field_name("body")
        assert body is not None
        if self._functions.setdefault(name, (self._syntax, body))[1] != body:
            raise InputError(f"Line {self._line(node)} defines {name} again. Rename one. {OTHER_SOURCES}")

    def _call(self, name: str, arguments: list[str]) -> None:
        scope = _Scope()
        self._calls.append(scope)
        if arguments != [unknown("$@")]:
            self._shadow(ARGUMENTS)
            self._variables.values[ARGUMENTS] = arguments
        self._statement_in(*self._functions[name])
        self._merge_branches(self._calls.pop().left_early)
        for local, outer in scope.shadowed.items():
            self._restore(local, *outer)

    def _shadow(self, name: str) -> None:
        """Save a variable, so that it is restored when the current function returns."""
        outer = self._variables.values.get(name), self._variables.exported.get(name)
        self._calls[-1].shadowed.setdefault(name, outer)

    # Variables

    def _assignment(self, node: Node) -> tuple[str, list[str]]:
        found = re.fullmatch(r"(\w+)(\[.*?\])?(\+?)=(.*)", self._syntax.text(node), re.DOTALL)
        if found is None:
            raise self._unreadable(self._line(node))
        name, subscript, appends, value = found.groups()
        before = self._variables.get(name) or []
        if subscript or re.match(r"\(\s*\[", value):
            self._variables.values[name] = [*before, word_of(value, self._variables)]
            return name, [self._variables.stand_in(name)]
        if value.startswith("("):
            items = words_of(value[1:-1], self._variables)
            items = before + items if appends else items
        else:
            items = ["".join(before[:1] if appends else []) + word_of(value, self._variables), *before[1:]]
        # Copying text is cheap, and a data blend may be appended to thousands of times.
        self._count_work(len(value) + len(items) // 2 + sum(map(len, items)) // 200)
        return name, items

    def _declare(self, node: Node) -> None:
        keyword, variables = node.children[0].type, self._variables
        assigned = dict(
            self._assignment(child) for child in node.children if child.type == "variable_assignment"
        )
        words = self._words([child for child in node.children[1:] if child.type != "variable_assignment"])
        options = "".join(word[1:] for word in words if word.startswith("-"))
        if set(options) & set("fFp"):
            return
        # These change what later assignments do.
        if set(options) & set("ilun"):
            raise self._unreadable(self._line(node))
        names = [*assigned]
        for word in words:
            name, equals, value = word.partition("=")
            if _NAME.fullmatch(name):
                names.append(name)
                assigned.update({name: [value]} if equals else {})
            elif not word.startswith("-"):
                self._forget_all()
        for name in names:
            if self._calls and keyword not in ("export", "readonly") and "g" not in options:
                self._shadow(name)
                variables.values[name] = []
            if name in assigned:
                variables.set(name, assigned[name])
            if keyword == "export" or "x" in options:
                variables.exported[name] = True

    def _unset(self, words: list[str]) -> None:
        for word in words:
            if "-f" in words or word in self._functions:
                self._functions.pop(word, None)
            elif _NAME.fullmatch(word):
                self._variables.unset(word)
            elif array := _NAME.fullmatch(word.partition("[")[0]):
                self._variables.forget(array[0])
            elif word != "-v":
                self._forget_all()

    # Commands

    def _redirected_statement(self, node: Node) -> Outcome:
        body = last = node.child_by_field_name("body")
        redirects = [child for child in node.named_children if child != body]
        while last is not None and last.type in ("list", "pipeline", "negated_command"):
            last = last.named_children[-1]
        if any(
            redirect.child_by_field_name(name) for redirect in redirects for name in ("argument", "right")
        ):
            raise self._unreadable(self._line(node))
        if redirects and re.search(r"<\w[^<>\n]*\w>", self._syntax.text(redirects[0], redirects[-1])):
            raise InputError(f"Line {self._line(node)} has a <placeholder>. Fill it in. {OTHER_SOURCES}")
        if body is None or last is None:
            return None
        # The parser hands a redirection the arguments that follow it.
        self._after_redirect[last.id] = [
            part for redirect in redirects for part in redirect.children_by_field_name("destination")[1:]
        ]
        self._statement(body)
        return None

    def _command(self, node: Node) -> Outcome:
        parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        if not self._syntax.is_one_line(node.children):
            raise self._unreadable(self._line(node))
        words = self._words([*parts, *self._after_redirect.pop(node.id, [])])
        while words[:1] in (["time"], ["builtin"], ["command"]):
            del words[0]
        settings = [child for child in node.children if child.type == "variable_assignment"]
        if not settings:
            return self._simple_command(words, self._line(node))
        if not words:
            return self._sequence(settings)
        # They hold for this command alone.
        values, exported, names = dict(self._variables.values), dict(self._variables.exported), []
        for setting in settings:
            name, items = self._assignment(setting)
            self._variables.values[name], self._variables.exported[name] = items, True
            names.append(name)
        outcome = self._simple_command(words, self._line(node))
        for name in names:
            self._restore(name, values.get(name), exported.get(name))
        return outcome

    def _restore(self, name: str, items: list[str] | None, is_exported: bool | None) -> None:
        self._variables.values.pop(name, None)
        self._variables.exported.pop(name, None)
        if items is not None:
            self._variables.values[name] = items
        if is_exported is not None:
            self._variables.exported[name] = is_exported

    def _simple_command(self, words: list[str], line: int) -> Outcome:
        variables = self._variables
        match words:
            case [name, *arguments] if name in self._functions:
                self._call(name, arguments)
            case [] | ["true" | ":", *_]:
                return True
            case ["false", *_]:
                return False
            case ["test", *operands]:
                return holds(operands)
            case ["exit" | "return" | "break" | "continue" as name, *_]:
                scopes = {"exit": [], "return": self._calls[-1:]}.get(name, self._loops)
                for scope in scopes:
                    scope.left_early.append(self._copy())
                self._is_reached = False
            case ["source" | "." | "eval", first, *_] if _SETS_UP_TOOLS.search(first.rstrip("\0")):
                pass
            case ["source" | ".", file, *_]:
                self.unread_files[UNKNOWN.sub(r"\1", file)] = None
                self._forget_all()
            case ["eval", *rest]:
                count = len(self.commands)
                self._read_quoted(" ".join(rest), line)
                if re.match(r"\s*\w*\0", " ".join(rest)) and len(self.commands) == count:
                    self._forget_all()
            case ["read" | "readarray" | "mapfile" | "getopts", *names] | ["printf", "-v", *names]:
                for name in filter(_NAME.fullmatch, [*(word.partition("[")[0] for word in names), "OPTARG"]):
                    variables.forget(name)
            case ["let", *expressions]:
                forget_changed(" ".join(expressions), variables)
            case ["shift", *_]:
                self._forget_arguments()
            case ["set", *options]:
                for before, option in zip(["", *options], options, strict=False):
                    if re.fullmatch(r"[-+]\w*a\w*|allexport", option):
                        variables.exports_all = (before if option == "allexport" else option)[:1] == "-"
                    elif option == "--" or not (option[:1] in ("-", "+") or before.endswith("o")):
                        self._forget_arguments()
            case ["export" | "declare" | "unset" | "local" | "alias", *_]:
                raise self._unreadable(line)
            case [name, *_] if name not in _ONLY_PRINT:
                self._note_program(words, line)
                self._is_reached = name != "exec" or len(words) == 1
        return None

    def _forget_all(self) -> None:
        self._count_work(10 * len(self._variables.values))
        self._variables.forget_all()

    def _forget_arguments(self) -> None:
        if self._calls:
            self._shadow(ARGUMENTS)
        self._variables.values[ARGUMENTS] = [unknown("$@, once shifted or set")]

    def _note_program(self, words: list[str], line: int) -> None:
        is_call = training_call(words, {}) is not None
        index = None if is_call else _quoted_command_index(words)
        if index is not None:
            self._run_in_other_shell(words[:index], words[index], words[index + 1 :], line)
        elif is_call or has_flags(words):
            self._count_work(len(self._variables.values))
            self.commands.append(ShellCommand(line, words, self._variables.environment()))

    def _run_in_other_shell(self, launcher: list[str], code: str, following: list[str], line: int) -> None:
        is_wrapped = code.startswith("--wrap=") or launcher[-1:] == ["--wrap"]
        if (
            following
            and ".py" in code
            and not is_wrapped
            and not re.search(r"\$\{?[@*\d]", UNKNOWN.sub("", code))
        ):
            raise InputError(
                f"Line {line} has words after its quoted command, which do not reach it. In quotes, an array "
                f"is one word only as ${{NAME[*]}}. {OTHER_SOURCES}"
            )
        inherited = self._variables.environment() | variables_in(launcher)
        values = {name: [] if value is None else [value] for name, value in inherited.items()}
        values |= {"IFS": [BLANKS], ARGUMENTS: following[1:]}
        exported = {name: True for name, value in inherited.items() if value is not None}
        variables = Variables(values, exported, has_unseen=self._variables.has_unseen)
        self._in_subshell(partial(self._read_quoted, code.removeprefix("--wrap="), line), variables)

    def _read_quoted(self, code: str, line: int) -> None:
        self._count_work(10 * len(code))
        outer, self._quoting_line = self._quoting_line, line
        self.read(code)
        self._quoting_line = outer

    def _words(self, nodes: list[Node]) -> list[str]:
        # The parser splits some words in two.
        touches = [a.end_byte == b.start_byte for a, b in pairwise(nodes)]
        source = "".join(
            self._syntax.text(node) + ("" if is_joined else " ")
            for node, is_joined in zip(nodes, [*touches, False], strict=False)
        )
        words = words_of(source, self._variables)
        self._count_work(sum(map(len, words)))
        return words

    def _word(self, node: Node) -> str:
        return word_of(self._syntax.text(node), self._variables)

    def _copy(self) -> Variables:
        self._count_work(len(self._variables.values))
        return self._variables.copy()

    def _count_work(self, work: int) -> None:
        self._work += work
        if self._work > _MOST_WORK:
            raise InputError(f"The script is too long to follow. Shorten a copy. {OTHER_SOURCES}")

    def _line(self, node: Node) -> int:
        return self._quoting_line or self._syntax.line(node)

    def _unreadable(self, line: int) -> InputError:
        return InputError(
            f"Line {line} is not shell syntax that twinrun can read. Reword it, in a copy. {OTHER_SOURCES}"
        )


def _quoted_command_index(words: list[str]) -> int | None:
    """Find the word in which `bash -c`, `ssh`, `sbatch --wrap` and the like have their command."""
    for index, word in enumerate(words):
        follows_c = (
            index > 1 and re.fullmatch(r"-[a-z]*c", words[index - 1]) and words[index - 2].endswith("sh")
        )
        if follows_c or (re.search(r"\.py\s", word) and has_flags([word.removeprefix("--wrap=")])):
            return index
    return None
