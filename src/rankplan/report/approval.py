"""The verdict of `approve`, for people and for programs."""

import textwrap
from collections.abc import Iterator, Sequence

import msgspec

from rankplan.report.words import printable
from rankplan.spec.findings import Criterion


def approval_json(criteria: Sequence[Criterion]) -> str:
    verdict = {"approved": all(each.met for each in criteria), "criteria": criteria}
    return msgspec.json.format(msgspec.json.encode(verdict)).decode() + "\n"


def approval_lines(criteria: Sequence[Criterion], width: int) -> Iterator[tuple[str, str]]:
    for number, each in enumerate(criteria, start=1):
        status, tone = ("met", "heading") if each.met else ("NOT MET", "bad")
        yield f"{number}. {each.name}: {status}", tone
        wrapped = textwrap.wrap(printable(each.message), width - 3, break_on_hyphens=False)
        yield from ((f"   {line}", "plain") for line in wrapped)
    if unmet := [str(number) for number, each in enumerate(criteria, start=1) if not each.met]:
        yield f"Approval withheld on {', '.join(unmet)}. No file was changed.", "bad"
    else:
        yield "Approved for production.", "good"
