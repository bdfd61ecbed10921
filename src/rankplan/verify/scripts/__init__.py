"""Audits launch scripts and manifests."""

from rankplan.spec.findings import Finding
from rankplan.spec.plan import Outcome


def recognises(text: str) -> bool:
    return False


def audit(text: str, file: str, planned: Outcome) -> list[Finding]:
    return []
