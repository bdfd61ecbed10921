"""The findings of `check`, for people and for programs."""

from collections import Counter
from collections.abc import Sequence

from rankplan.plural import counted
from rankplan.report.lines import Line, Lines, Tone, indented
from rankplan.report.words import json_text
from rankplan.spec.findings import Finding

_TONES: dict[str, Tone] = {
    "fault": "bad",
    "caution": "warning",
    "unknown": "warning",
    "info": "heading",
}


def findings_json(findings: Sequence[Finding]) -> str:
    return json_text({"findings": findings})


def findings_lines(findings: Sequence[Finding], width: int) -> Lines:
    for each in findings:
        where = f", line {each.line}" if each.line else ""
        yield Line(f"{each.severity}: {each.code}{where}", _TONES[each.severity])
        yield from indented(each.message, width)
        if each.fix:
            yield from indented(f"Fix: {each.fix}", width)
    counts = Counter(each.severity for each in findings)
    verdict = counted(counts["fault"], "fault") if counts["fault"] else "No fault"
    unknown = f"; {counts['unknown']} could not be worked out" if counts["unknown"] else ""
    yield Line(f"{verdict}{unknown}.", "bad" if counts["fault"] else "good")
