"""The pods of a Kubernetes manifest, and their containers as shell commands."""

import re
import shlex
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from rankplan.errors import InputError
from rankplan.readers.documents import load_document
from rankplan.readers.located import Document, KeyPath
from rankplan.spec.value import Value
from rankplan.verify.shell import Command, Unknown, Word, commands

KIND = re.compile(
    r"""(?m)(?:^[ \t]*+|[{,] ?)["']?kind["']?[ \t]*:[ \t]*["']?"""
    r"(?:JobSet|LeaderWorkerSet|PyTorchJob|TrainJob|MPIJob|Job|Pod|Deployment|StatefulSet)\b"
)
_MAX_DOCUMENTS = 2000
_REFERENCE = re.compile(r"(\$\$|\$\([A-Z_][A-Z0-9_]*\))")


class Part(Value, frozen=True):
    """A value in a manifest. What is missing or of the wrong type reads as empty."""

    value: Any
    path: KeyPath
    document: Document
    source: tuple[str, ...]  # the document's lines
    lines_before: int

    def at(self, *keys: str) -> "Part":
        value = self.value
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return replace(self, value=value, path=(*self.path, *keys))

    def children(self) -> list["Part"]:
        if isinstance(self.value, list):
            return [
                replace(self, value=v, path=(*self.path, str(n))) for n, v in enumerate(self.value)
            ]
        return [self.at(key) for key in self.value] if isinstance(self.value, dict) else []

    @property
    def line(self) -> int:
        return self.lines_before + (self.document.line_of(self.path) or 1)

    @property
    def text(self) -> str:
        return str(self.value) if isinstance(self.value, str | int | float) else ""

    @property
    def count(self) -> int | None:
        return int(self.text) if re.fullmatch(r"[0-9]{1,9}", self.text) else None


def objects(text: str) -> Iterator[Part]:
    pieces, lines_before = re.split(r"(?m)^---(?=\s|$)", text), 0
    if len(pieces) > _MAX_DOCUMENTS:
        raise InputError(f"holds more than {_MAX_DOCUMENTS} documents", remedy="Check one job's.")
    for piece in pieces:
        if KIND.search(piece):
            try:
                document = load_document(piece, None)
            except InputError:
                load_document("\n" * lines_before + piece, None)  # fails with the file's own lines
                raise
            root = Part(document.value, (), document, tuple(piece.split("\n")), lines_before)
            yield from root.at("items").children() or [root]
        lines_before += piece.count("\n")


def pod_templates(part: Part, owners: tuple[Part, ...] = ()) -> Iterator[tuple[Part, ...]]:
    """Each template, followed by what holds it, nearest first."""
    if part.at("spec", "containers").children():
        yield (part, *owners)
    else:
        for child in part.children():
            yield from pod_templates(child, (part, *owners))


def container_commands(container: Part, kind: str) -> list[Command]:
    env: dict[str, Word] = {}
    if kind in ("PyTorchJob", "TrainJob"):
        env["PET_NNODES"] = Unknown("$PET_NNODES")  # Kubeflow sets it
    lines = {}
    for entry in container.at("env").children():
        name, value = entry.at("name").text, entry.at("value").text
        unsure = entry.at("valueFrom").value or re.search(r"(?<!\$)\$\(", value)
        env[name] = Unknown(value or f"${name}") if unsure else value.replace("$$", "$")
        lines[name] = entry.at("value").line
    words = [*container.at("command").children(), *container.at("args").children()]
    # The image's entry point is not known, but its arguments and environment still are.
    text, line = [] if container.at("command").value else ["exec"], 1
    first = min((word.line for word in words), default=container.line)
    for word in words:
        written = "".join(
            word.source[word.line - word.lines_before - 1 : word.line - word.lines_before]
        )
        starts = word.line - first + 1 + bool(re.search(r"[|>][-+]?\s{0,9}$", written))
        text.append("\\\n" * (starts - line) + _quoted(word.text))
        line = max(line, starts) + word.text.count("\n")
    return [_moved(each, first - 1, lines) for each in commands(" ".join(text), env)]


def _quoted(word: str) -> str:
    """Kubernetes fills in $(NAME), and reads $$ as $."""
    pieces = _REFERENCE.split(word)
    return "".join(
        shlex.quote(piece) if at % 2 == 0 else "'$'" if piece == "$$" else f'"${{{piece[2:-1]}}}"'
        for at, piece in enumerate(pieces)
    )


def _moved(command: Command, by: int, env_lines: dict[str, int]) -> Command:
    return replace(
        command,
        line=command.line + by,
        word_lines=tuple(line + by for line in command.word_lines),
        env_lines={
            n: at + by if at else env_lines.get(n, 0) for n, at in command.env_lines.items()
        },
        parent=command.parent and _moved(command.parent, by, env_lines),
    )
