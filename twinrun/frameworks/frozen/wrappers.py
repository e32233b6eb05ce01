"""Find the files and variables that a command and its shell scripts name, since no shell is watched."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

PYTHON_ON_PATH = "the Python on PATH"
"""Stands among the variables for the program that a bare `python` starts."""

_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh"})
_SHEBANG = re.compile(rb"#!.*\b(ba|da|z|k)?sh\b")
_STARTS_PYTHON = re.compile(r"python[\d.]*|torchrun|accelerate|deepspeed")
_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)(?::?[-=]([^{}]*))?\}|\$([A-Za-z_]\w*)")
_ANY_VARIABLE = re.compile(r"\$\{?[#!]?([A-Za-z_]\w*)")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_OWN_FOLDER = re.compile(r"\$\(.*dirname.*(?:\$\{?0|BASH_SOURCE).*\)")
_NAMES_AN_OUTPUT = re.compile(
    r"(?:^|[-_.])(out|output|save|log|logging|logdir|cache|tmp|dump|results?)(?:$|[-_.])"
)
_ACTIVATES = re.compile(r".*/(activate|conda\.sh|mamba\.sh)")
_LONGEST_SCRIPT = 1 << 20


@dataclass
class Mentions:
    """What a command and its shell scripts name."""

    files: set[Path] = field(default_factory=set)
    """Files that exist, and scripts that would be sourced if they did."""
    folders: set[Path] = field(default_factory=set)
    outputs: set[Path] = field(default_factory=set)
    """Where a shell redirects to."""
    variables: set[str] = field(default_factory=set)
    blind_spot: str | None = None
    """Why the scripts may read more than this."""


def mentions(words: Sequence[str], folder: Path, variables: Mapping[str, str]) -> Mentions:
    """Find what a command that starts in `folder` names."""
    reader = _ScriptReader(folder, dict(variables))
    if "/" not in words[0] and words[0] not in (*_SHELLS, "env"):
        reader.found.variables.add(PYTHON_ON_PATH)
    reader.read_words(words, script=None)
    return reader.found


class _ScriptReader:
    def __init__(self, folder: Path, variables: dict[str, str]) -> None:
        self.found, self._folder, self._variables = Mentions(), folder, variables
        self._assigned: set[str] = set()
        self._scripts: set[Path] = set()

    def read_words(self, words: Sequence[str], script: str | None) -> None:
        """Read one line of `script`, or else the command itself, which no shell expands."""
        is_for_a_shell = False
        for index, word in enumerate(words):
            before = words[index - 1] if index else ";"
            if is_for_a_shell and re.fullmatch(r"-\w*c", before):
                self._read_text(word, "the command", self._folder)
                continue
            text = self._expand_variables(word) if script else word
            is_sourced = before in ("source", ".") and (
                index == 1 or words[index - 2] in (";", "&&", "||", "then", "do", "else", "{")
            )
            if script and (assigned := _ASSIGNMENT.fullmatch(text)):
                self._assign(assigned[1], assigned[2], word, script)
            if _STARTS_PYTHON.fullmatch(text):
                self.found.variables.add(PYTHON_ON_PATH)
            if script and is_sourced:
                self._source(text, word, script)
            elif script and (before in (">", ">>", "&>") or "tee" in words[max(0, index - 2) : index]):
                self.found.outputs.add(self._path(text))
            elif script and before == "cd":
                self._folder = self._path(text)
            else:
                option, _, value = text.rpartition("=")
                option = option or (before if before.startswith("-") else "")
                if value and not _NAMES_AN_OUTPUT.search(option):
                    self._name_file(self._path(value), is_for_a_shell=is_for_a_shell)
                    # A script also names the folders that it makes, or puts on a search path.
                    if re.search(r"\w", value) and (not script or option.startswith("--")):
                        self.found.folders.update(filter(os.path.isdir, [self._path(value)]))
            is_for_a_shell = Path(text).name in _SHELLS or (is_for_a_shell and text.startswith("-"))

    def _name_file(self, path: Path, *, is_for_a_shell: bool) -> None:
        # Unlike Path's, this test takes a long text for no file.
        if os.path.isfile(path) and path not in self.found.outputs:  # noqa: PTH113
            self.found.files.add(path)
            if is_for_a_shell or _is_a_shell_script(path):
                self._read_script(path)

    def _source(self, text: str, as_written: str, script: str) -> None:
        # An argument is read as a word of the command, and a relative path stays in the frozen copy.
        if _ACTIVATES.fullmatch(text) or re.fullmatch(r"\$\{?\d\}?", text):
            return
        if not re.search(r"[$`*]", text):
            self.found.files.add(path := self._path(text))
            if path.is_file() and not str(path).startswith(("/etc/", "/usr/", f"{Path.home()}/.")):
                self._read_script(path)
        elif not re.match(r"(\./)?\w", text):
            self.found.blind_spot = (
                f"{script} sources a file whose name is only known when it runs ({as_written})"
            )

    def _assign(self, name: str, value: str, as_written: str, script: str) -> None:
        if name == "PYTHONPATH" and name not in _ANY_VARIABLE.findall(as_written):
            self.found.blind_spot = f"{script} replaces PYTHONPATH. Write PYTHONPATH=DIR:$PYTHONPATH there"
        self._variables[name] = value
        self._assigned.add(name)

    def _read_script(self, file: Path) -> None:
        if file not in self._scripts and file.stat().st_size <= _LONGEST_SCRIPT:
            self._scripts.add(file)
            self._read_text(file.read_text(errors="replace"), file.name, file.parent)

    def _read_text(self, text: str, script: str, own_folder: Path) -> None:
        for line in text.replace("\\\n", " ").splitlines():
            line = _OWN_FOLDER.sub(lambda found: "${TWINRUN_HERE}" + "/.." * found[0].count("/.."), line)
            self._variables["TWINRUN_HERE"] = str(own_folder)
            if not line.lstrip().startswith("#"):
                self.found.variables |= set(_ANY_VARIABLE.findall(line)) - self._assigned
                self.read_words(_split(line), script)

    def _expand_variables(self, word: str) -> str:
        def value(found: re.Match[str]) -> str:
            return self._variables.get(found[1] or found[3]) or self._expand_variables(found[2] or "")

        return os.path.expanduser(_VARIABLE.sub(value, word))  # noqa: PTH111

    def _path(self, text: str) -> Path:
        return Path(os.path.normpath(self._folder / text))


def _split(line: str) -> list[str]:
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        return list(lexer)
    except ValueError:
        # A quotation that goes on in the next line.
        return line.split()


def _is_a_shell_script(file: Path) -> bool:
    if not os.access(file, os.R_OK):
        return False
    with file.open("rb") as opened:
        return file.suffix in (".sh", ".bash") or bool(_SHEBANG.match(opened.readline(100)))
