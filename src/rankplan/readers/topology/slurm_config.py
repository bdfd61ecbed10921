"""The syntax that Slurm's configuration files share: comments, continuation, Include, Key=Value."""

import os.path
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import NamedTuple

from rankplan.errors import InputError
from rankplan.readers.topology.source import Source

MAX_CHARACTERS = 8 * 2**20  # this and the next three count a file with all that it includes
MAX_LINES = 200_000
MAX_LIST_ITEMS = 1_000_000
MAX_FILES = 1_000
MAX_INCLUDE_DEPTH = 16

CUT_SHORT = "Copy the whole file again, or end the line if it is complete."
INCLUDE = re.compile(r"include\s+([^\s=].*)", re.IGNORECASE)
_COMMENT = re.compile(r"(?<!\\)#.*")
_NOT_A_KEY = r"(?![A-Za-z]++\s*+=)"
# People put blanks after commas and inside brackets, so those do not end a value.
_BARE = rf"""{_NOT_A_KEY}(?:[^\s"'=,\[]++|\[[^\]=]*+\]?|\s*+,(?:\s++{_NOT_A_KEY})?)++"""
_SETTING = re.compile(
    rf"""([A-Za-z]++)\s*+=(?:\s*+(?:"([^"]*+)"|'([^']*+)'|({_BARE})))?+(?:\s++|$)"""
)


class Statement(NamedTuple):
    """One line of settings, with its continuation lines joined."""

    file: str
    line: int
    settings: dict[str, str]  # keys in lower case, in the line's order
    ends_abruptly: bool  # the text stops here, with no line end

    @property
    def kind(self) -> str:
        """The first key."""
        return next(iter(self.settings))

    @property
    def is_cut(self) -> bool:
        """Whether the text stops in the middle of a value."""
        last = next(reversed(self.settings.values()))
        return self.ends_abruptly and (not last or last.endswith((",", "-")))

    def error(self, problem: str, remedy: str | None) -> InputError:
        return InputError(problem, file=self.file, place=f"line {self.line}", remedy=remedy)

    def cut_short(self) -> InputError:
        return self.error("the file is cut short in the middle of this line", CUT_SHORT)


@dataclass
class _Spent:
    characters: int = 0
    lines: int = 0
    commas: int = 0
    files: int = 0

    def add(self, text: str, file: str) -> None:
        self.characters += len(text)
        self.lines += text.count("\n")
        self.commas += text.count(",")
        self.files += 1
        for spent, limit, what in (
            (self.characters, MAX_CHARACTERS, "characters"),
            (self.lines, MAX_LINES, "lines"),
            (self.commas, MAX_LIST_ITEMS, "items in its lists"),
            (self.files, MAX_FILES, "included files"),
        ):
            if spent > limit:
                raise InputError(
                    f"the configuration has more than {limit:,} {what}",
                    file=file,
                    remedy="Check that this is the right file, and shorten lists with ranges.",
                )


def statements(text: str, source: Source) -> Iterator[Statement]:
    """The settings of a file and of those that it includes, in order."""
    return _statements(text, source, (source.file,), _Spent())


def check_keys(line: Statement, known: Sequence[str], what: str) -> None:
    spelling = {key.lower(): key for key in known}
    for key in line.settings:
        if key not in spelling:
            near = get_close_matches(key[:40], spelling, n=1)
            raise line.error(
                f"{key[:40]!r} is not a key of {what}",
                f"Did you mean {spelling[near[0]]}?" if near else f"Use {', '.join(known)}.",
            )


def _statements(
    text: str, source: Source, files: tuple[str, ...], spent: _Spent
) -> Iterator[Statement]:
    file = files[-1]
    spent.add(text, file)
    for number, line, abrupt in _joined_lines(text, file):
        here = Statement(file, number, {}, abrupt)
        if include := INCLUDE.fullmatch(line):
            name, included = _include(include[1].strip("\"'"), here, source, files)
            yield from _statements(included, source, (*files, name), spent)
        else:
            _fill(here, line)
            yield here


def _joined_lines(text: str, file: str) -> Iterator[tuple[int, str, bool]]:
    lines = text.split("\n")
    pending: list[str] = []
    first = 0
    for number, raw in enumerate(lines, 1):
        line = (_COMMENT.sub("", raw).replace("\\#", "#") if "#" in raw else raw).rstrip()
        if not pending:
            first = number
        if line.endswith("\\"):
            pending.append(line[:-1])
        elif line or (pending and number < len(lines)):
            if joined := ("".join(pending) + line).strip():
                yield first, joined, number == len(lines)
            pending = []
    if pending:
        raise InputError(
            "the line ends in a backslash, but no line follows: the file is cut short",
            file=file,
            place=f"line {first}",
            remedy="Copy the whole file again, or remove the backslash.",
        )


def _include(name: str, at: Statement, source: Source, files: tuple[str, ...]) -> tuple[str, str]:
    if len(files) > MAX_INCLUDE_DEPTH:
        raise at.error(
            f"Include nests more than {MAX_INCLUDE_DEPTH} files deep",
            "Include the files from the first one.",
        )
    try:
        file, text = source.include(name, at.file)
    except InputError as error:
        raise at.error(
            f"cannot include {name[:200]!r}: {error.problem}",
            "Copy that file too, and name it relative to this one.",
        ) from None
    if os.path.normpath(file) in map(os.path.normpath, files):
        raise at.error(f"{name} includes itself, in a cycle", "Remove this Include line.")
    return file, text


def _fill(statement: Statement, line: str) -> None:
    position = 0
    while position < len(line):
        match = _SETTING.match(line, position)
        if not match:
            raise statement.error(
                f"{line[position : position + 40]!r} is not a Key=Value setting",
                "Complete the line if it was cut short, or put # before a remark.",
            )
        key = match[1].lower()
        if key in statement.settings:
            raise statement.error(
                f"{match[1]} is set twice on one line",
                "Join the two values with a comma, or start a new line.",
            )
        statement.settings[key] = (match[2] or match[3] or match[4] or "").strip()
        position = match.end()
