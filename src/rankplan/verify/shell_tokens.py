"""Splits shell text into statements whose words are still as they were typed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from rankplan.errors import InputError

# Text whose value is not known travels between these two marks, so that it survives quoting.
OPEN, CLOSE = "\x01", "\x02"
MAX_DEPTH = 30

_CLOSERS = {"(": ")", "{": "}", '"': '"', "`": "`"}
_PLAIN = re.compile(r"""[^\s;&|()<>'"`$\\\x01]+""")
_GAP = re.compile(r"(?:[^\S\n]|\\[ \t]*\n)+")
_REDIRECT = re.compile(r"\d?(?:<<<|<<-?|[<>]&|&>>?|>>|>\||[<>])(?!\()")
_OPERATOR = re.compile(r"&&|\|\||;;&?|\|&|[;&|()\n]")
_ARRAY_START = re.compile(r"\w+\+?=\(")
_ANSI_QUOTED = re.compile(r"\$'(?:[^'\\]|\\.)*+'?", re.DOTALL)


@dataclass
class Statement:
    words: list[tuple[str, int]] = field(default_factory=list)  # each with its line
    end: str = ""  # the operator after it
    target: str = ""  # the file that it writes
    heredoc: tuple[str, int, bool] | None = None  # text, first line, and whether it is expanded


def too_involved(what: str) -> InputError:
    return InputError(f"the script {what}", remedy="Check only the part that launches the job.")


def skip(text: str, at: int, depth: int = 0) -> int:
    """Where the quotation, substitution or escape that starts at `at` ends."""
    if depth > MAX_DEPTH:
        raise too_involved(f"nests more than {MAX_DEPTH} deep")
    char = text[at]
    if char in ("'", OPEN):
        return text.find("'" if char == "'" else CLOSE, at + 1) + 1 or len(text)
    if char == "$":
        if quoted := _ANSI_QUOTED.match(text, at):
            return quoted.end()
        return skip(text, at + 1, depth) if text.startswith(("(", "{"), at + 1) else at + 1
    if char not in _CLOSERS:
        return min(at + 1 + (char == "\\"), len(text))
    inner = {'"': "\\$`", "`": "\\", "(": "\\$`'\"(", "{": "\\$`'\""}[char] + OPEN
    at += 1
    while at < len(text) and text[at] != _CLOSERS[char]:
        if char == "(" and text[at] == "#" and text[at - 1] in " \t\n":
            at = _line_end(text, at)
        elif text[at] in inner and not (char == '"' and text.startswith("$'", at)):
            at = skip(text, at, depth + 1)
        else:
            at += 1
    return min(at + 1, len(text))


def _line_end(text: str, at: int) -> int:
    end = text.find("\n", at)
    return len(text) if end < 0 else end


def _word_end(text: str, at: int) -> int:
    if array := _ARRAY_START.match(text, at):
        return skip(text, array.end() - 1)
    if text.startswith(("<(", ">(", "(("), at):
        return skip(text, at + (text[at] != "("))
    while at < len(text) and not text[at].isspace() and text[at] not in ";&|()<>":
        plain = _PLAIN.match(text, at)
        at = plain.end() if plain else skip(text, at)
    return at


def _heredoc(text: str, at: int, delimiter: str) -> tuple[str, int]:
    start = at
    while at < len(text):
        end = _line_end(text, at)
        if text[at:end].strip() == delimiter:
            return text[start:at], end + 1
        at = end + 1
    return text[start:], len(text)


def statements(text: str, line: int = 1) -> Iterator[Statement]:
    """An #SBATCH line is a statement whose first word is #SBATCH."""
    at, now, redirect = 0, Statement(), ""
    waiting: list[tuple[Statement, str]] = []
    held: list[Statement] = []  # a line's statements wait for its heredocs
    while at < len(text):
        start = at
        if gap := _GAP.match(text, at):
            at = gap.end()
        elif text[at] == "#" and not (text.startswith("#SBATCH", at) and text[at - 1 : at] in "\n"):
            at = _line_end(text, at)
        elif arrow := _REDIRECT.match(text, at):
            at, redirect = arrow.end(), arrow[0]
        elif not text.startswith("((", at) and (operator := _OPERATOR.match(text, at)):
            at, now.end = operator.end(), operator[0]
            held.append(now)
            now, redirect = Statement(), ""
            if operator[0] == "\n":
                for owner, mark in waiting:
                    first, delimiter = line + text.count("\n", start, at), mark.strip("'\"\\")
                    line, start = first, at
                    body, at = _heredoc(text, at, delimiter)
                    owner.heredoc = (body, first, mark == delimiter)
                yield from held
                waiting, held = [], []
        else:
            at = max(_word_end(text, at), at + 1)
            if redirect.lstrip("0") in ("<<", "<<-"):
                waiting.append((now, text[start:at]))
            elif redirect in (">", ">>"):
                now.target = text[start:at]
            elif not redirect:
                now.words.append((text[start:at], line))
            redirect = ""
        line += text.count("\n", start, at)
    yield from (*held, now)
