"""The objects of a Kubernetes manifest, as values that know their lines."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from rankplan.errors import InputError
from rankplan.readers.documents import load_document
from rankplan.readers.located import Document, KeyPath
from rankplan.spec.value import Value

_RUNS = re.compile(
    r"""(?m)(?:^[ \t]*+|[{,] ?)["']?(?:containers["']?[ \t]*:|kind["']?[ \t]*:[ \t]*["']?"""
    r"(?:JobSet|LeaderWorkerSet|PyTorchJob|TrainJob|MPIJob|Job|Pod|Deployment|StatefulSet)\b)"
    r"""|^[ \t-]*+["']?(?:command|args)["']?[ \t]*:"""
)
_MAX_DOCUMENTS = 2000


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
    def lines(self) -> list[int]:
        """For each line of its text. Only a literal block keeps the file's own line ends."""
        at = self.line - self.lines_before
        written = "".join(self.source[at - 1 : at])[-20:]
        block = re.search(r"([|>])[-+]?\s{0,9}$", written)
        first, step = self.line + bool(block), bool(block and block[1] == "|")
        return [first + each * step for each in range(self.text.count("\n") + 1)]

    @property
    def text(self) -> str:
        return str(self.value) if isinstance(self.value, str | int | float) else ""

    @property
    def count(self) -> int | None:
        return int(self.text) if re.fullmatch(r"[0-9]{1,9}", self.text) else None


def is_manifest(text: str) -> bool:
    piped = re.search(r"\A\s*+#!|\bkubectl [^\n]{0,200}<<", text)
    return "apiVersion" in text and not piped and bool(_RUNS.search(text))


def objects(text: str) -> Iterator[Part]:
    pieces, lines_before = re.split(r"(?m)^---(?=\s|$)", text), 0
    if len(pieces) > _MAX_DOCUMENTS:
        raise InputError(f"holds more than {_MAX_DOCUMENTS} documents", remedy="Check one job's.")
    for piece in pieces:
        if _RUNS.search(piece):
            try:
                document = load_document(piece, None)
            except InputError:
                load_document("\n" * lines_before + piece, None)  # fails with the file's own lines
                raise
            root = Part(document.value, (), document, tuple(piece.split("\n")), lines_before)
            yield from root.at("items").children() or [root]
        lines_before += piece.count("\n")
