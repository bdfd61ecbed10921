"""Judges a layout: a file of degrees, or a framework's command or config."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from rankplan.errors import InputError
from rankplan.plural import listed
from rankplan.spec.findings import Finding
from rankplan.spec.layout import Layout
from rankplan.spec.plan import Outcome
from rankplan.verify.layouts.commands import stated_in_script, stated_in_workload
from rankplan.verify.layouts.documents import holds_settings, stated_in_document
from rankplan.verify.layouts.judge import judge
from rankplan.verify.layouts.request import request_of
from rankplan.verify.layouts.settings import BESIDE_LAYOUT, DEGREES, Stated
from rankplan.verify.manifests import Workload, is_manifest, workloads

MOST_LAYOUTS = 32


def recognises(text: str) -> bool:
    try:
        return is_manifest(text) or holds_settings(text) or bool(stated_in_script(text))
    except InputError:
        return False


def _stated(text: str, file: str) -> list[Stated]:
    if not holds_settings(text):
        return stated_in_script(text)
    try:
        stated = stated_in_document(text, file)
    except InputError:
        if found := stated_in_script(text):  # a script that writes a config
            return found
        raise
    if stated.program or not DEGREES.isdisjoint(stated.settings):
        return [stated]
    raise InputError(
        "no degree of parallelism is given as a key with a number",
        remedy="Write one layout, with keys such as tp: 8 at its top level.",
    )


def started(commands: Sequence[Stated], planned: Outcome) -> Layout | None:
    """The degrees of the first command that shows them all, or else the plan's."""
    with suppress(InputError):  # `audit` reports it
        for stated in commands:
            if stated.unresolved(*DEGREES):
                return None
            if not stated.hidden or "ep" in stated.settings:
                return request_of(stated, planned.job).degrees
    return planned.record.selected or planned.record.to_measure


def no_layout(line: int | None = None, owner: str = "") -> Finding:
    return Finding(
        code="no_layout",
        severity="unknown",
        message=f"{owner}No layout is judged, as no command here shows one.",
        line=line,
        fix="Check the script or config that it runs by itself, or write the flags out.",
    )


def _unjudged(found: Sequence[Workload], judged: Sequence[Stated]) -> Iterator[Finding]:
    """A manifest's helpers, such as a router, have no GPU and need no layout."""
    owners = {each.owner for each in judged}
    for workload in found:
        if workload.title not in owners and (workload.gpus or not judged):
            yield no_layout(workload.workers[0].containers[0].line, f"{workload.title}: ")


def _identity(stated: Stated) -> str:
    values = {key: replace(each, line=None) for key, each in stated.settings.items()}
    values = {k: v for k, v in values.items() if k == "model" or k not in BESIDE_LAYOUT}
    return repr((sorted(values.items()), stated.program, stated.hidden))


def audit(text: str, file: str, planned: Outcome) -> list[Finding]:
    """A layout that is started several times is judged once."""
    objects = workloads(text) if is_manifest(text) else None
    if objects is None:
        given = _stated(text, file)
    elif objects:
        given = [stated for each in objects for stated in stated_in_workload(each)]
    else:
        raise InputError("this manifest starts no container", remedy="Give that of the job's pods.")
    alike: dict[str, list[Stated]] = {}
    for stated in given:
        alike.setdefault(_identity(stated), []).append(stated)
    if len(alike) > MOST_LAYOUTS:
        problem = f"it starts {len(alike):,} layouts, and the limit is {MOST_LAYOUTS}"
        raise InputError(problem, remedy="Check it in parts.")
    found = list(_unjudged(objects or (), given))
    for same in alike.values():
        owners = listed(list(dict.fromkeys(each.owner for each in same if each.owner)), 2)
        for each in judge(same[0], planned):
            found.append(replace(each, message=f"{owners}: {each.message}") if owners else each)
    return found
