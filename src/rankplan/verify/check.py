"""Judges somebody's file against a job. Each kind of file has an auditor, told by content."""

import re
from collections.abc import Mapping
from typing import Protocol, get_args

from rankplan.errors import InputError
from rankplan.spec.findings import Finding, Severity
from rankplan.spec.plan import Outcome
from rankplan.verify import layouts, ranks, scripts

_LOAD_TEST_KEY = r'"(?:request_throughput|aiperf_version|(?:mean|median)_(?:ttft|tpot)(?:_ms)?)" *:'


class Auditor(Protocol):
    def recognises(self, text: str) -> bool: ...

    def audit(self, text: str, file: str, planned: Outcome) -> list[Finding]: ...


# Every auditor that recognises a text judges it: a script can hold a layout as well.
AUDITORS: Mapping[str, Auditor] = {
    "a layout, or a framework's command or config": layouts,
    "a launch script or a Kubernetes manifest": scripts,
    "a hostfile, a probe's output or an NCCL_DEBUG=INFO log": ranks,
}


def _is_load_test(text: str) -> bool:
    """Such a result may quote its server's degrees, or the command that started it."""
    return text.lstrip()[:1] in ("{", "[") and bool(re.search(_LOAD_TEST_KEY, text))


def check(text: str, file: str, planned: Outcome) -> list[Finding]:
    """The gravest findings first."""
    if _is_load_test(text):
        raise InputError(
            "this is a load test's result, which `check` does not judge",
            file=file,
            remedy="Give it to `rankplan approve PLAN --load-test FILE`.",
        )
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
    if scripts in auditors and layouts not in auditors:  # silence would read as a pass
        found.append(layouts.no_layout())
    return sorted(dict.fromkeys(found), key=lambda each: get_args(Severity).index(each.severity))
