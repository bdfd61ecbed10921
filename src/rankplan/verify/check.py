"""Judges somebody's file against a job. Each kind of file has an auditor, told by content."""

from collections.abc import Mapping
from typing import Protocol, get_args

from rankplan.errors import InputError
from rankplan.spec.findings import Finding, Severity
from rankplan.spec.plan import Outcome
from rankplan.verify import layouts, ranks, scripts


class Auditor(Protocol):
    def recognises(self, text: str) -> bool: ...

    def audit(self, text: str, file: str, planned: Outcome) -> list[Finding]: ...


# Every auditor that recognises a text judges it: a script can hold a layout as well.
AUDITORS: Mapping[str, Auditor] = {
    "a layout, or a framework's command or config": layouts,
    "a launch script": scripts,
    "a hostfile, a probe's output or an NCCL_DEBUG=INFO log": ranks,
}


def check(text: str, file: str, planned: Outcome) -> list[Finding]:
    """The gravest findings first."""
    auditors = [auditor for auditor in AUDITORS.values() if auditor.recognises(text)]
    if not auditors:
        raise InputError(
            "this is nothing that can be checked" if text.strip() else "there is nothing in it",
            file=file,
            remedy=f"Give {'; or '.join(AUDITORS)}.",
        )
    try:
        found = [finding for each in auditors for finding in each.audit(text, file, planned)]
    except InputError as error:
        raise error.within(file=file) from None
    return sorted(dict.fromkeys(found), key=lambda each: get_args(Severity).index(each.severity))
