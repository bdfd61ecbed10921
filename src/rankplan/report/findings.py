"""The findings of `check`, for people and for programs."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec

from rankplan.plural import counted
from rankplan.report.words import printable
from rankplan.spec.findings import Finding

_TONES = {"fault": "bad", "caution": "warning", "unknown": "warning", "info": "heading"}


def findings_json(findings: Sequence[Finding]) -> str:
    return msgspec.json.format(msgspec.json.encode({"findings": findings})).decode() + "\n"


def findings_lines(findings: Sequence[Finding], width: int) -> Iterator[tuple[str, str]]:
    for each in findings:
        where = f", line {each.line}" if each.line else ""
        yield f"{each.severity}: {each.code}{where}", _TONES[each.severity]
        for text in (each.message, *[f"Fix: {each.fix}"] * bool(each.fix)):
            wrapped = textwrap.wrap(printable(text), width - 2, break_on_hyphens=False)
            yield from ((f"  {line}", "plain") for line in wrapped)
    counts = Counter(each.severity for each in findings)
    verdict = counted(counts["fault"], "fault") if counts["fault"] else "No fault"
    unknown = f"; {counts['unknown']} could not be worked out" if counts["unknown"] else ""
    yield f"{verdict}{unknown}.", "bad" if counts["fault"] else "good"
