"""YAML 1.2, built from the parser's events so that every limit holds before the work is done."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from rankplan.errors import InputError
from rankplan.readers.located import (
    MAX_DEPTH,
    MAX_NUMBER_DIGITS,
    Document,
    KeyPath,
    line_at,
    place_at,
    repeated_key,
    too_deep,
    too_many_digits,
)
from rankplan.readers.yaml_runs import Runs, without_runs

MAX_ALIASED_VALUES = 100_000

_STANDARD_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = ("str", "int", "float", "bool", "null", "map", "seq")
_INTEGER = r"[-+]?\d+(?:_\d+)*"
_FLOAT = r"[-+]?(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}


def parse_yaml(text: str) -> Document:
    """The one document in `text`; its value is None where there is none."""
    if odd := re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", text):
        raise InputError(
            f"holds the control character U+{ord(odd[0]):04X}",
            place=place_at(line_at(text, odd.start())),
            remedy="Remove it.",
        )
    # The scanner looks far ahead, in quadratic time, before it yields a run of brackets.
    if run := re.search(rf"(?:[\[{{] *){{{MAX_DEPTH + 1}}}", text):
        raise too_deep(line_at(text, run.start()))
    shorter, runs = without_runs(text)
    if runs:
        with suppress(InputError):  # the whole text shows the fault as it was written
            document = _parse(shorter, runs)
            if not runs:  # one that is left over lay in a string or a comment
                return document
    return _parse(text, {})


def _parse(text: str, runs: Runs) -> Document:
    """Takes out of `runs` each one that it puts back into its list."""
    try:
        return _Builder(YAML(typ="safe", pure=True).parse(text), runs).document()
    # The scanner lets Python's own errors out on a bad escape or %YAML directive.
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:
        raise _syntax_error(error, text) from None


class _Builder:
    def __init__(self, stream: Iterator[Any], runs: Runs) -> None:
        self.stream = stream
        self.runs = runs
        self.lines: dict[KeyPath, int] = {}
        self.spellings: dict[KeyPath, str] = {}
        self.anchors: dict[str, tuple[object, KeyPath]] = {}
        self.aliased_values = 0

    def document(self) -> Document:
        found = None
        for event in self.stream:
            if isinstance(event, events.NodeEvent):
                if found is None:
                    found = self.node(event, ())
                elif getattr(event, "value", None) != "":
                    raise _at(event, "a second document starts here", "Keep one to a file.")
        return Document(found, self.lines, self.spellings)

    def node(self, event: Any, path: KeyPath) -> object:
        if isinstance(event, events.AliasEvent):
            return self.alias(event, path)
        tag = str(event.tag or "").removeprefix(_STANDARD_TAG)
        if tag and tag not in _PLAIN_TAGS:
            raise _at(event, f"the tag {tag} is not supported", "Give a plain value.")
        value: object
        if isinstance(event, events.ScalarEvent):
            is_text = event.style or tag == "str"
            value = event.value if is_text else self.scalar(event.value, _line(event), path)
        elif len(path) >= MAX_DEPTH:
            raise too_deep(_line(event))
        elif isinstance(event, events.MappingStartEvent):
            value = self.mapping(path)
        else:
            value = self.sequence(path)
        if event.anchor:
            self.anchors[event.anchor] = (value, path)
        return value

    def scalar(self, text: str, line: int, path: KeyPath) -> object:
        try:
            value = _resolve(text)
        except OverflowError:
            raise too_many_digits(path, line) from None
        if isinstance(value, int | float):
            self.spellings[path] = text
        return value

    def sequence(self, path: KeyPath) -> list[object]:
        items: list[object] = []
        while not isinstance(event := next(self.stream), events.SequenceEndEvent):
            inner = (*path, str(len(items)))
            self.lines[inner] = _line(event)
            items.append(self.node(event, inner))
            start = event.start_mark.index, getattr(event, "value", "")
            for line, word in self.runs.pop(start, ()):
                inner = (*path, str(len(items)))
                self.lines[inner] = line
                items.append(self.scalar(word, line, inner))
        return items

    def mapping(self, path: KeyPath) -> dict[str, object]:
        """Keys stay as they were written, so they are text as in JSON."""
        own: dict[str, object] = {}
        while not isinstance(event := next(self.stream), events.MappingEndEvent):
            if not isinstance(event, events.ScalarEvent):
                raise _at(event, "a key must be a word or a number", "Fill in any {{ template }}.")
            inner = (*path, event.value)
            if event.value in own:
                raise repeated_key(inner, _line(event), self.lines[inner])
            self.lines[inner] = _line(event)
            own[event.value] = self.node(next(self.stream), inner)
        merged = own.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                place = place_at(self.lines[*path, "<<"], path)
                raise InputError("<< merges only mappings", place=place, remedy="Give it one.")
            own |= {key: value for key, value in other.items() if key not in own}
        return own

    def alias(self, event: Any, path: KeyPath) -> object:
        if event.anchor not in self.anchors:
            raise _at(
                event,
                f"the alias *{event.anchor} is undefined, or refers to itself",
                f"Define &{event.anchor} earlier and outside it, or put the text in quotes.",
            )
        value, source = self.anchors[event.anchor]
        if source in self.spellings:
            self.spellings[path] = self.spellings[source]
        return self.copy(value, event, len(path))

    def copy(self, value: object, event: Any, depth: int) -> object:
        self.aliased_values += 1
        if self.aliased_values > MAX_ALIASED_VALUES:
            problem = f"aliases expand past the limit of {MAX_ALIASED_VALUES:,} values"
            raise _at(event, problem, "Use fewer aliases of aliases.")
        if depth > MAX_DEPTH:
            raise too_deep(_line(event))
        if isinstance(value, dict):
            return {key: self.copy(item, event, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self.copy(item, event, depth + 1) for item in value]
        return value


def _resolve(text: str) -> object:
    """An unquoted scalar's value under YAML 1.2's core schema."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"(?i)[-+]?\.(?:inf|nan)", text):
        return float(text.replace(".", ""))
    prefixed = re.fullmatch(r"0x[0-9a-fA-F]+|0o[0-7]+", text)
    if not prefixed and not re.fullmatch(_FLOAT, text):
        return text
    if len(text) > MAX_NUMBER_DIGITS:
        raise OverflowError
    if prefixed:
        return int(text, 0)
    return int(text) if re.fullmatch(_INTEGER, text) else float(text)


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _at(event: Any, problem: str, remedy: str) -> InputError:
    return InputError(problem, place=place_at(_line(event)), remedy=remedy)


def _syntax_error(error: Exception, text: str) -> InputError:
    remedy = "Check the indentation, the space after each colon, and that quotes close."
    if not isinstance(error, MarkedYAMLError) or error.problem_mark is None:
        return InputError("not valid YAML", remedy="Check its backslashes and % directives.")
    mark, context, problem = error.problem_mark, error.context or "", error.problem or ""
    if "escape" in problem:
        remedy = "Put text that has backslashes in single quotes."
    elif "flow" in context:
        remedy = "Close the bracket and check its commas; inside { }, quote text that has [ or ]."
    elif "cannot start any token" in problem:
        remedy = "Put that value in quotes."
    # What was left open is at fault, not the later place where the parser gave up.
    if error.context_mark and re.search("flow|quoted|simple key", context):
        mark = error.context_mark
    near = "".join(text.split("\n")[mark.line : mark.line + 1]).strip()[:60]
    return InputError(
        f"not valid YAML at {near!r}" if near else "not valid YAML: it ends too early",
        place=place_at(mark.line + 1),
        remedy=remedy,
    )
