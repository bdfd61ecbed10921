"""Finds and checks the table of `nvidia-smi topo -m`, however its blanks were mangled."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rankplan.errors import InputError

MAX_DEVICES = 512
MAX_CHARACTERS = 2 * 2**20

# GPU0 followed by another column's name; in a row, it is followed by a cell.
HEADER = re.compile(
    r"GPU0(?:[^\S\n]++(?!(?:X|NV\d+|PIX|PXB|PHB|NODE|SYS|SOC)\b)"
    r"(?:CPU\b|[a-z_]++\d))",
    re.IGNORECASE,
)
# The underline of the header, after a paste has dropped or replaced its escape character.
_UNDERLINE = re.compile(r"(?:\^\[|\\e|\\033|\\x1b|[\x1b\ufffd\u241b])?\[[04]?m", re.IGNORECASE)
_TITLE = re.compile(r"\b(?:CPU\s+Affinity|NUMA\s+Affinity|GPU\s+NUMA\s+ID)\b", re.IGNORECASE)
_CELL = re.compile(r"X|NV[0-9]{1,3}|PIX|PXB|PHB|NODE|SYS|SOC")
_GPU = re.compile(r"GPU[0-9]+", re.IGNORECASE)
_TITLES = ("CPU AFFINITY", "NUMA AFFINITY", "GPU NUMA ID")
AGAIN = "Save the whole output again with: nvidia-smi topo -m > node.txt"


class Row(NamedTuple):
    line: int
    name: str
    cells: list[str]  # in upper case, one for each device
    tail: str  # the affinity columns, blanks and all


class Matrix(NamedTuple):
    line: int
    devices: list[str]  # the GPUs come first
    gpus: int
    tail_columns: int
    rows: list[Row]
    after: list[tuple[int, str]]  # numbered lines, up to the next table


def refusal(line: int, problem: str, remedy: str = AGAIN) -> InputError:
    return InputError(problem, place=f"line {line}", remedy=remedy)


def matrices(text: str) -> Iterator[Matrix]:
    """Each table in the text: a paste may hold those of several nodes."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"there are more than {MAX_CHARACTERS:,} characters", remedy=AGAIN)
    lines = _UNDERLINE.sub("", text).split("\n")
    headers = _headers(lines)
    for start, end in zip(headers, [*list(headers)[1:], len(lines)], strict=True):
        # srun, pdsh and quoted mail put one label before every line.
        label = lines[start][: headers[start]].strip()
        body = [
            (number, stripped)
            for number, line in enumerate(lines[start + 1 : end], start + 2)
            if (stripped := line.lstrip().removeprefix(label).lstrip())
        ]
        yield _matrix(start + 1, lines[start][headers[start] :], body)


def _headers(lines: Sequence[str]) -> dict[int, int]:
    """The index of each header line, and where in it the first column starts."""
    headers = {i: found.start() for i, line in enumerate(lines) if (found := HEADER.search(line))}
    if not headers:
        first = next((i for i, line in enumerate(lines, 1) if _GPU.search(line)), 1)
        raise refusal(first, "the matrix has no header line")
    # A bug report may go on to remarks, or to the like-shaped table of `topo -p2p`.
    return {i: at for i, at in headers.items() if _TITLE.search(lines[i])} or headers


def _matrix(line: int, header: str, body: list[tuple[int, str]]) -> Matrix:
    devices = _TITLE.split(header)[0].split()
    titles = tuple(" ".join(title.upper().split()) for title in _TITLE.findall(header))
    gpus = _count_gpus(line, devices)
    if titles != _TITLES[: len(titles)]:
        raise refusal(line, f"the header's last columns are not {', '.join(_TITLES)}")
    rows: list[Row] = []
    for index, device in enumerate(devices):
        if index == len(body):
            last = rows[-1].line if rows else line
            raise refusal(last, f"the matrix is cut short: the row of {device} is missing")
        number, text = body[index]
        if index == gpus and "legend" in text.lower():
            break  # trimmed on purpose, and the GPUs' rows say it all
        rows.append(_row(number, text, device, devices))
    after = body[len(rows) :]
    if after and _is_row(after[0][1]):
        raise refusal(after[0][0], f"the row of {after[0][1].split()[0][:40]} has no column")
    _check_cells(rows, gpus)
    return Matrix(line, devices, gpus, len(titles), rows, after)


def _count_gpus(line: int, devices: Sequence[str]) -> int:
    if len(devices) > MAX_DEVICES:
        raise refusal(line, f"the header names more than {MAX_DEVICES} devices")
    if len({device.upper() for device in devices}) < len(devices):
        raise refusal(line, "the header names a device twice")
    gpus = sum(1 for device in devices if _GPU.fullmatch(device))
    for index, device in enumerate(devices[: max(gpus, 1)]):
        if device.upper() != f"GPU{index}":
            raise refusal(line, f"the header has {device[:40]} where GPU{index} belongs")
    return gpus


def _is_row(text: str) -> bool:
    words = text.upper().split(None, 2)
    return len(words) > 1 and bool(_CELL.fullmatch(words[1])) and words[0].isidentifier()


def _row(line: int, text: str, device: str, devices: Sequence[str]) -> Row:
    name, *words = text.upper().split(None, len(devices) + 1)
    if name != device.upper():
        raise refusal(line, f"the row of {device} is missing: found {text[:30]!r} in its place")
    cells = words[: len(devices)]
    for column, cell in enumerate(cells):
        if not _CELL.fullmatch(cell):
            raise refusal(
                line,
                f"the row of {device} has {cell[:20]!r} under {devices[column]}, "
                "where a link such as NV18, PIX or SYS belongs",
            )
    if len(cells) < len(devices):
        raise refusal(
            line, f"the row of {device} is cut short: {len(cells)} of {len(devices)} links"
        )
    rest = words[-1] if len(words) > len(devices) else ""
    if rest and _CELL.fullmatch(rest.split()[0]):
        raise refusal(line, f"the row of {device} has more links than the header has devices")
    # The blanks before the tail can show that its first column is empty.
    upper = text.upper()
    tail = upper[len(upper[: len(upper) - len(rest)].rstrip()) :]
    return Row(line, device, ["SYS" if cell == "SOC" else cell for cell in cells], tail)


def _check_cells(rows: Sequence[Row], gpus: int) -> None:
    for a, row in enumerate(rows):
        for b, cell in enumerate(row.cells):
            if (cell == "X") != (a == b):
                raise refusal(
                    row.line, f"the row of {row.name} must have X in its own column and no other"
                )
            if cell.startswith("NV") and max(a, b) >= gpus:
                raise refusal(row.line, f"the row of {row.name} shows NVLink to a NIC")
            if b < a and cell != rows[b].cells[a]:
                raise refusal(
                    row.line,
                    f"the matrix is not symmetric: {row.name} to {rows[b].name} is {cell}, "
                    f"but the way back is {rows[b].cells[a]} on line {rows[b].line}",
                )
