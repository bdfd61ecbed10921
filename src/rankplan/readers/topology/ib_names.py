"""What the free-text descriptions of InfiniBand devices say, and which ones a site leaves out."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from rankplan.errors import InputError
from rankplan.hostlist import check_host_name

_ADAPTER = (
    r"(?i)(?:hca[-_]?\d+|(?:mlx\d|hfi\d|bnxt_re|irdma)\w*"
    r"|(?:mthca|qib|ib)\d+|(?:ib|roce)[ops]\d\w*)"
)
_FACTORY = (
    r"(?i)\b(?:mellanox|nvidia|technologies|voltaire|qlogic|intel|connect-?(?:x|ib)\S*|infinihost"
    r"|infinipath|bluefield\S*|quantum\S*|switch(?:ib|x)|infiniscale\S*|gateway|adapter|MT\d{4,5})(?!\S)"
)
_DEFAULTS = {"localhost", "ubuntu", "debian", "centos", "fedora", "linux", "none", "unknown"}


def host_name(description: str) -> str | None:
    """By convention the first word, unless the maker or an installer wrote it."""
    name, _, rest = description.partition(" ")
    if not re.fullmatch(_ADAPTER, rest) and (
        re.search(_FACTORY, description) or re.fullmatch(_ADAPTER, description)
    ):
        return None
    if not name or name.partition(".")[0].lower() in _DEFAULTS:
        return None
    try:
        return check_host_name(name)
    except InputError:
        return None


def is_aggregation_node(description: str) -> bool:
    """SHARP's reduction engine, which is inside a switch and shows as an adapter."""
    return "aggregation node" in description.lower()


def is_manager(host: str) -> bool:
    return bool(re.search(r"(?i)ufm(?![a-z])|(?<![a-z])(?:ufm|opensm)", host))


def suggests_storage(name: str) -> bool:
    words = r"storage|lustre|gpfs|beegfs|weka|(?<![a-z])(?:stor|ddn|oss|mds|nsd|vast)(?![a-z])"
    return bool(re.search(words, name.lower()))


def switch_names(descriptions: Mapping[str, str]) -> dict[str, str]:
    """A name for each switch. The GUID is added where the description does not tell it apart."""
    names = {key: _switch_name(text) for key, text in descriptions.items() if key[0] == "S"}
    uses = Counter(names.values())
    return {
        key: name if name and uses[name] == 1 else f"{name or 'switch'}-{key[2:]}"
        for key, name in names.items()
    }


def excluded(
    descriptions: Mapping[str, str], patterns: Sequence[str]
) -> tuple[set[str], list[str]]:
    """The devices that the patterns match in any letter case, and the patterns that match none."""
    devices: set[str] = set()
    unused = dict.fromkeys(patterns)
    for key, text in descriptions.items() if patterns else ():
        guid, short = key[2:], key[2:].lstrip("0")
        parts = (_switch_name(text),) if key[0] == "S" else text.split(" ", 1)
        names = [
            name.lower() for name in (text, *parts, key, guid, short, f"0x{guid}", f"0x{short}")
        ]
        for pattern in patterns:
            if any(fnmatchcase(name, pattern.lower()) for name in names):
                devices.add(key)
                unused.pop(pattern, None)
    return devices, list(unused)


def _switch_name(description: str) -> str:
    # A managed switch is "MF0;name:model/U1", and a director's module "MF0;name:model/L01/U1".
    if managed := re.fullmatch(r"(?i)MF\d;([^:]+):[^/]*(/\w+)?/U(\d+)", description):
        description = (
            managed[1] + (managed[2] or "") + (f"/U{managed[3]}" if managed[3] != "1" else "")
        )
    elif re.search(_FACTORY, description):
        return ""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", description).strip("-.")[:64]
