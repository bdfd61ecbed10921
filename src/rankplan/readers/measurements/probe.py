"""What `rankplan probe` saved."""

import re

import msgspec

from rankplan.errors import InputError
from rankplan.readers.documents import load_json
from rankplan.spec.probe import PROBE_FORMAT_VERSION, Probe

_AGAIN = "Give the file as `rankplan probe` wrote it."


def is_probe(text: str) -> bool:
    return text.lstrip().startswith("{") and bool(re.search(r'"kind"\s*:\s*"probe"', text))


def read_probe(text: str, file: str) -> Probe:
    value = load_json(text, file)
    version = value.get("format_version") if isinstance(value, dict) else None
    if isinstance(version, int) and version > PROBE_FORMAT_VERSION:
        raise InputError(
            f"is a probe of format {version}, and this release reads {PROBE_FORMAT_VERSION}",
            file=file,
            remedy="Upgrade rankplan.",
        )
    try:
        probe = msgspec.convert(value, Probe)
    except msgspec.ValidationError as error:
        raise InputError(f"is not a probe's output: {error}", file=file, remedy=_AGAIN) from None
    for reach, fit in probe.links.items():
        if not (1e-6 <= fit.bandwidth_gb_s <= 1e9 and 0 <= fit.latency_us <= 1e9):
            problem = "no link has these figures"
            raise InputError(problem, file=file, place=f"links.{reach}", remedy=_AGAIN)
    if not 0 < (probe.oversubscription or 1) <= 1e4:
        problem = "no fabric has this ratio"
        raise InputError(problem, file=file, place="oversubscription", remedy=_AGAIN)
    return probe
