"""A container's GPUs, and what it runs as shell commands with its variables."""

import re
import shlex
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from rankplan.spec.value import Value
from rankplan.verify.manifests.parts import Part
from rankplan.verify.shell import Command, Unknown, Word, commands

_REFERENCE = re.compile(r"(\$\$|\$\([A-Z_][A-Z0-9_]*\))")
_MOST_VALUE = 2**16  # references to references can double a value at each step


class Container(Value, frozen=True, kw_only=True):
    line: int
    gpus: int | None  # None where it asks for none by number
    gpus_line: int
    commands: tuple[Command, ...]
    shows_env: bool  # no variable comes from a ConfigMap, a Secret or a sourced file as a whole


def container_of(part: Part, provided: Mapping[str, Word]) -> Container:
    env, env_lines = dict(provided), {}
    for entry in part.at("env").children():
        name, value = entry.at("name").text, entry.at("value")
        env[name] = Unknown(f"${name}") if entry.at("valueFrom").value else _filled(value.text, env)
        env_lines[name] = value.line
    text, lines = _script(part)
    found = tuple(_moved(each, lines, env_lines) for each in commands(text, env))
    sources = any(each.words[0] in ("source", ".") for each in found)
    asked = [
        each
        for key in ("resources", "resourcesPerNode")
        for bound in ("limits", "requests")
        for each in part.at(key, bound).children()
        if each.path[-1].endswith("/gpu")
    ]
    return Container(
        line=part.line,
        gpus=(asked[0].count or None) if asked else None,
        gpus_line=asked[0].line if asked else part.line,
        commands=found,
        shows_env=not (sources or part.at("envFrom").value),
    )


def _filled(value: str, env: Mapping[str, Word]) -> Word:
    """Kubernetes fills in $(NAME) from the variables before it, and reads $$ as $."""
    pieces: list[Word] = [
        piece if at % 2 == 0 else "$" if piece == "$$" else env.get(piece[2:-1], Unknown(piece))
        for at, piece in enumerate(_REFERENCE.split(value))
    ]
    if sum(len(str(each)) for each in pieces) > _MOST_VALUE:
        return Unknown(value)
    text = "".join(map(str, pieces))
    return Unknown(text) if any(isinstance(each, Unknown) for each in pieces) else text


def _script(container: Part) -> tuple[str, list[int]]:
    """Its command as shell text, and the file's line for each line of that text."""
    words = [*container.at("command").children(), *container.at("args").children()]
    text, lines = [], []
    if not container.at("command").value:
        # Where the image's entry point is not known, its arguments and environment still are.
        text.append("vllm serve" if "vllm-openai" in container.at("image").text else "exec")
        lines.append(words[0].line if words else container.line)
    for word in words:
        text.append(_quoted(word.text))
        lines += word.lines
    return " \\\n".join(text), lines or [container.line]


def _quoted(word: str) -> str:
    return "".join(
        shlex.quote(piece) if at % 2 == 0 else "'$'" if piece == "$$" else f'"${{{piece[2:-1]}}}"'
        for at, piece in enumerate(_REFERENCE.split(word))
    )


def _moved(command: Command, lines: Sequence[int], env_lines: Mapping[str, int]) -> Command:
    def in_file(line: int) -> int:
        return lines[min(line, len(lines)) - 1]

    return replace(
        command,
        line=in_file(command.line),
        word_lines=tuple(map(in_file, command.word_lines)),
        env_lines={
            name: in_file(at) if at else env_lines.get(name, 0)
            for name, at in command.env_lines.items()
        },
        parent=command.parent and _moved(command.parent, lines, env_lines),
    )
