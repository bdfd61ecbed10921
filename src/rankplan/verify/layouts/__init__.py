"""Judges a layout: a file of degrees, or a framework's command or config."""

from contextlib import suppress

from msgspec.structs import replace

from rankplan.errors import InputError
from rankplan.spec.findings import Finding
from rankplan.spec.layout import Layout
from rankplan.spec.plan import Outcome
from rankplan.verify.layouts.commands import stated_in_command, stated_in_commands
from rankplan.verify.layouts.documents import holds_settings, stated_in_document
from rankplan.verify.layouts.judge import judge
from rankplan.verify.layouts.request import request_of, serves
from rankplan.verify.layouts.settings import DEGREES, Stated
from rankplan.verify.shell import Command

MOST_LAYOUTS = 32


def recognises(text: str) -> bool:
    try:
        return holds_settings(text) or bool(stated_in_commands(text))
    except InputError:
        return False


def _stated(text: str, file: str) -> list[Stated]:
    if not holds_settings(text):
        return stated_in_commands(text)
    try:
        stated = stated_in_document(text, file)
    except InputError:
        if found := stated_in_commands(text):  # a script that writes a config
            return found
        raise
    if stated.program or not DEGREES.isdisjoint(stated.settings):
        return [stated]
    raise InputError(
        "no degree of parallelism is given as a key with a number",
        remedy="Write one layout, with keys such as tp: 8 at its top level.",
    )


def started(text: str, planned: Outcome) -> Layout | None:
    """The degrees of a script's first command that shows them all, or else the plan's."""
    with suppress(InputError):  # `audit` reports it
        for stated in stated_in_commands(text):
            if stated.unresolved(*DEGREES):
                return None
            if not stated.hidden or "ep" in stated.settings:
                return request_of(stated, planned.job).degrees
    return planned.record.selected or planned.record.to_measure


def server_ranks(command: Command) -> int | None:
    """The fewest ranks that an engine's command starts on its own node, where it shows that."""
    with suppress(InputError):  # `audit` reports it
        stated = stated_in_command(command)
        if stated and serves(stated) and not (stated.hidden or stated.unresolved("nodes")):
            return (
                (stated.count("tp") or 1)
                * (stated.count("pp") or 1)
                // (stated.count("nodes") or 1)
            )
    return None


def audit(text: str, file: str, planned: Outcome) -> list[Finding]:
    """A layout that a script starts several times is judged once."""
    distinct: dict[str, Stated] = {}
    for stated in _stated(text, file):
        values = {key: replace(each, line=None) for key, each in stated.settings.items()}
        distinct.setdefault(repr(replace(stated, settings=values)), stated)
    if len(distinct) > MOST_LAYOUTS:
        problem = f"it starts {len(distinct):,} layouts, and the limit is {MOST_LAYOUTS}"
        raise InputError(problem, remedy="Check it in parts.")
    return [finding for stated in distinct.values() for finding in judge(stated, planned)]
