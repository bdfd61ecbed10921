"""Reads topology files, telling each one's format by its content.

A format is a module with a cheap `recognises(text)` and a pure `parse(text, source)` that gives a
`Cluster`, and a line in `FORMATS`. It imports heavy libraries inside `parse`.
"""

import os.path
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from rankplan.errors import InputError
from rankplan.readers.text import read_text, unwrap_paste
from rankplan.readers.topology import nvidia_smi, topology_conf
from rankplan.readers.topology.merge import merge
from rankplan.readers.topology.source import Source
from rankplan.spec.cluster import Cluster

# Above what the largest format needs, yet small enough to refuse a wrong file at once.
MAX_FILE_BYTES = 8 * 2**20


class Format(Protocol):
    def recognises(self, text: str) -> bool: ...

    def parse(self, text: str, source: Source) -> Cluster: ...


# The first format that recognises a text reads it.
FORMATS: Mapping[str, Format] = {
    "Slurm topology.conf": topology_conf,
    "nvidia-smi topo -m": nvidia_smi,
}


def read_cluster(paths: Sequence[Path]) -> Cluster:
    """The one cluster that these files describe together."""
    return merge([(str(path), _read_file(path)) for path in paths])


def parse_cluster(text: str, source: Source) -> Cluster:
    """The cluster in one text of any known format, as a tool printed it or a person pasted it."""
    text = unwrap_paste(text)
    for known in FORMATS.values():
        if known.recognises(text):
            try:
                return known.parse(text, source)
            except InputError as error:
                raise error.within(file=source.file) from None
    raise InputError(
        "this is in no known topology format" if text.strip() else "there is nothing in it",
        file=source.file,
        remedy=f"Give one of these, whole: {'; '.join(FORMATS)}.",
    )


def _read_file(path: Path) -> Cluster:
    return parse_cluster(read_text(path, MAX_FILE_BYTES), Source(str(path), include=_read_included))


def _read_included(name: str, beside: str) -> tuple[str, str]:
    path = Path(beside).parent / name
    if os.path.exists(path) and not path.is_file():  # noqa: PTH110 - never raises
        raise InputError("it is not a plain file")  # a pipe would keep us waiting
    return str(path), unwrap_paste(read_text(path, MAX_FILE_BYTES))
