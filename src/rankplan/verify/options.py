"""The value that a command gives one of its options."""

import re
from collections.abc import Sequence

from rankplan.spec.findings import Finding, Severity
from rankplan.spec.value import Value
from rankplan.verify.shell import Command, Unknown, Word


class Setting(Value, frozen=True):
    """The value of an option or a variable, and where it was written."""

    value: Word
    line: int

    @property
    def text(self) -> str:
        return str(self.value)

    @property
    def known(self) -> bool:
        return isinstance(self.value, str)

    @property
    def number(self) -> int | None:
        return int(self.text) if re.fullmatch(r"[0-9]{1,9}", self.text) else None

    @property
    def shown(self) -> str:
        text = "".join(char if char.isprintable() else " " for char in self.text[:81])
        return text if len(text) <= 80 else text[:77] + "..."

    def finding(self, code: str, severity: Severity, message: str, fix: str) -> Finding:
        return Finding(code=code, severity=severity, message=message, line=self.line, fix=fix)

    def unresolved(self, what: str) -> Finding:
        message = f"{what} depends on {self.shown}, which the text does not decide."
        return self.finding(
            "unresolved", "unknown", message, "Write its value in, and check again."
        )


def option(
    command: Command, names: Sequence[str], start: int = 0, end: int | None = None
) -> Setting | None:
    """Its last mention, as `--a-b=1`, `--a_b 1` or `-N1`. A switch's value means nothing."""
    words = command.words[:end]
    for at in range(len(words) - 1, start - 1, -1):
        text = str(words[at])
        name, equals, value = text.partition("=")
        if text[:2] in names and text[2:] and not equals:
            name, equals, value = text[:2], "=", text[2:]
        if name.replace("_", "-") not in names:
            continue
        line = command.word_lines[at]
        if not equals:
            return Setting(words[at + 1] if at + 1 < len(words) else "", line)
        return Setting(Unknown(value) if isinstance(words[at], Unknown) else value, line)
    return None
