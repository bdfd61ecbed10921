"""Files as clean text, whatever saved them, and pasted text without its wrapping."""

import codecs
import os
import re
import select
import stat
import textwrap
import time
from pathlib import Path
from typing import BinaryIO

from rankplan.errors import InputError

MAX_FILE_BYTES = 64 * 2**20
PIPE_WAIT_S = 30.0  # `<(ssh node nvidia-smi topo -m)` may take a while

_NO_SUCH_FILE = "no such file"
_CHUNK_BYTES = 2**20
_SAMPLE = 4096
_BOMS = (  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# With no mark, mostly-ASCII text shows its encoding by which bytes of four are zero.
_ZERO_PATTERNS: dict[tuple[bool, ...], str] = {
    (False, True, True, True): "utf-32-le",
    (True, True, True, False): "utf-32-be",
    (False, True, False, True): "utf-16-le",
    (True, False, True, False): "utf-16-be",
}
_CONTROL = r"[\x00-\x06\x0e-\x1a\x1c-\x1f]"
_ANSI = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-9A-Z])"
_FENCE = r"(?:```|~~~)[`~]*+[ \t]*+[\w.+-]*+[ \t]*$"
_PROMPT = (
    r"(?:\([\w.-]+\) )?"  # a conda or virtual environment
    r"(?:[$%\u276f\u279c\u03bb]"  # also csh, starship, oh-my-zsh and cmder
    r"|~[\w./-]*+ ?[$%\u276f]"
    r"|\[[\w.-]+@[\w.-]+[ :][^\]\n]*\] ?[$#%]"
    r"|[\w.-]+@[\w.-]+(?::[^\s$#>]*| \S+)? ?[$#%>]"
    r"|(?:ba|z)?sh-[\d.]+[$#]"
    r"|(?:PS )?[A-Z]:\\[^>\n]*>.*)"
    r"(?: .*)?$"
)


def read_text(path: Path, limit_bytes: int = MAX_FILE_BYTES) -> str:
    """The text of a file or a pipe, with Unix line ends."""
    try:
        return decode_text(_read_bytes(path, limit_bytes))
    except InputError as error:
        raise error.within(file=str(path)) from None
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(_NO_SUCH_FILE, file=str(path), remedy="Check the path.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"cannot be read ({cause})", file=str(path), remedy="Check its path and permissions."
        ) from None


def decode_text(data: bytes) -> str:
    """UTF-8, -16 or -32, or else the Western code page, as text with Unix line ends."""
    text = _decode(data).lstrip("\ufeff").rstrip("\x1a")
    sample = text[:_SAMPLE]
    if "\0" in text or len(re.findall(_CONTROL, sample)) * 50 > len(sample):
        raise InputError(
            "is a binary file, not text", remedy="Give a text file; unpack it if it is compressed."
        )
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def unwrap_paste(text: str) -> str:
    """Text without what a terminal, a chat or a wiki put around it. Lines keep their numbers."""
    text = re.sub(_ANSI, "", text)
    if not text.isascii():
        text = re.sub("[\u00a0\u2007\u2009\u202f]", " ", re.sub("[\u200b\u2060\ufeff]", "", text))
    text = re.sub(rf"(?m)^[ \t]*+(?:{_FENCE}|{_PROMPT})", "", text)
    return textwrap.dedent(text)


def no_such_file(path: object, place: str) -> InputError:
    """The fault is in the job that names the file, at `place`."""
    remedy = "Correct the path; in a job file it is relative to that file."
    return InputError(f"there is no file {path}", place=place, remedy=remedy)


def named_at(error: InputError, place: str) -> InputError:
    """An error from reading what a job names at `place`."""
    is_missing = error.problem == _NO_SUCH_FILE
    return no_such_file(error.file, place) if is_missing else error.within(place=place)


def _describe_size(size_bytes: int) -> str:
    for unit, scale in (("MiB", 2**20), ("KiB", 2**10)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.4g} {unit}"
    return f"{size_bytes} bytes"


def too_large(limit_bytes: int, file: str | None = None) -> InputError:
    return InputError(
        f"is larger than the limit of {_describe_size(limit_bytes)} for this kind of file",
        file=file,
        remedy="Check that it is the right file.",
    )


def _read_bytes(path: Path, limit_bytes: int) -> bytes:
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        raise InputError("is a folder, not a file", remedy="Name a file inside it.")
    if stat.S_ISFIFO(status.st_mode):
        # A blocking open would wait for ever on a pipe that has no writer.
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
            return _drain(pipe, limit_bytes)
    if not stat.S_ISREG(status.st_mode):
        raise InputError("is a device or a socket, not a file", remedy="Give a file or a pipe.")
    if status.st_size <= limit_bytes:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)  # files under /proc misstate their size
        if len(data) <= limit_bytes:
            return data
    raise too_large(limit_bytes)


def _drain(pipe: BinaryIO, limit_bytes: int) -> bytes:
    data = bytearray()
    deadline = time.monotonic() + PIPE_WAIT_S
    while len(data) <= limit_bytes:
        left_s = deadline - time.monotonic()
        if left_s <= 0 or not select.select([pipe], [], [], left_s)[0]:
            raise InputError(
                f"is a pipe that did not end within {PIPE_WAIT_S:g} seconds",
                remedy="Save the command's output to a file, and give that.",
            )
        chunk = pipe.read(_CHUNK_BYTES)
        if chunk == b"":
            return bytes(data)
        data += chunk or b""
    raise too_large(limit_bytes)


def _decode(data: bytes) -> str:
    for encoding in (_wide_encoding(data) or "utf-8-sig", "cp1252"):
        try:
            return data.decode(encoding)
        except UnicodeDecodeError:
            continue
    return data.decode("latin-1")


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _BOMS:
        if data.startswith(mark):
            return encoding
    columns = (data[start:_SAMPLE:4] for start in range(4))
    return _ZERO_PATTERNS.get(tuple(column.count(0) * 2 > len(column) for column in columns))
