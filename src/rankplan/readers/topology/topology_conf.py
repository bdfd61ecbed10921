"""Slurm's topology.conf: a tree of switches, or a row of blocks."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from itertools import pairwise

from msgspec.structs import replace

from rankplan import hostlist
from rankplan.errors import InputError
from rankplan.readers.topology.fabric import MAX_TIERS, Switch, leaf_cluster, some, tree_cluster
from rankplan.readers.topology.slurm_config import INCLUDE, Statement, statements
from rankplan.readers.topology.source import Source
from rankplan.spec.cluster import Cluster

MAX_SWITCHES = 32_768

# The keys of each kind of line, by its first key. LinkSpeed has no unit, so nothing is taken
# from it. Level is what `scontrol show topology` adds to the same lines.
_KEYS = {
    "switchname": ("SwitchName", "Nodes", "Switches", "LinkSpeed", "Level"),
    "blockname": ("BlockName", "Nodes"),
    "blocksizes": ("BlockSizes",),
}
_KNOWN = {kind: frozenset(map(str.lower, keys)) for kind, keys in _KEYS.items()}
_OPENING = re.compile(r"(?im)^[ \t#]*+(?:(?:switch|block|ring)name|blocksizes)[ \t]*+=")
_FIRST_SETTING = re.compile(r"(?m)^[ \t]*+([^#\s].*)")
_COMMENTED = re.compile(r"(?im)^[ \t]*+#[ \t#]*+(?:switch|block)name[ \t]*+=[ \t]*+(\S{1,80})")
_NAME = re.compile(r"[^\s,\[\]]{1,253}")
_CUT_SHORT = "Copy the whole file again, or end the line if it is complete."


def recognises(text: str) -> bool:
    if _OPENING.search(text):
        return True
    first = _FIRST_SETTING.search(text)
    return bool(first and INCLUDE.fullmatch(first[1]) and "=" not in text)


def parse(text: str, source: Source) -> Cluster:
    lines = _checked(statements(text, source))
    size_lines = [line for line in lines if "blocksizes" in line.settings]
    switches = _switches([line for line in lines if "blocksizes" not in line.settings])
    commented = [name for name in _COMMENTED.findall(text) if name not in switches]
    if not switches:
        raise InputError(
            "every SwitchName or BlockName line is commented out, so there are no nodes"
            if commented
            else "there are no switches or blocks",
            remedy="Give each leaf a line such as SwitchName=leaf0 Nodes=gpu[01-16].",
        )
    if "switchname" in lines[0].settings:
        cluster = tree_cluster(switches)
    else:
        cluster = _block_cluster(list(switches.values()), _block_sizes(size_lines))
    if not cluster.nodes:
        raise lines[0].error("no line lists any nodes", "Add Nodes= to the leaves or blocks.")
    if commented:
        note = f"The lines for {some(commented)} are commented out, and are not read."
        return replace(cluster, warnings=(*cluster.warnings, note))
    return cluster


def _checked(found: Iterable[Statement]) -> list[Statement]:
    lines: list[Statement] = []
    for line in found:
        _check_keys(line)
        if lines and ("switchname" in line.settings) != ("switchname" in lines[0].settings):
            raise line.error(
                "switches and blocks are mixed, and Slurm reads only one kind",
                "Keep the lines that TopologyPlugin in slurm.conf selects.",
            )
        if len(lines) >= MAX_SWITCHES:
            raise line.error(
                f"there are more than {MAX_SWITCHES:,} switches or blocks",
                "Keep only the part of the cluster to plan on.",
            )
        last = next(reversed(line.settings.values()))
        bare = len(line.settings) == 1 and "blocksizes" not in line.settings
        if line.ends_abruptly and (bare or not last or last.endswith((",", "-"))):
            raise line.error("the file is cut short in the middle of this line", _CUT_SHORT)
        lines.append(line)
    return lines


def _check_keys(line: Statement) -> None:
    kind = next(iter(line.settings))
    if kind == "ringname":
        raise line.error(
            "ring topologies (RingName) are not supported, as they have no leaves",
            "Describe the cluster with SwitchName or BlockName lines.",
        )
    if kind not in _KEYS:
        raise line.error(
            f"a line cannot start with the key {kind[:40]!r}",
            "Start with SwitchName, BlockName or BlockSizes; to continue a line, "
            "end the one before with a backslash.",
        )
    for key in line.settings:
        if key not in _KNOWN[kind]:
            spelling = {known.lower(): known for known in _KEYS[kind]}
            near = get_close_matches(key[:40], spelling, n=1)
            raise line.error(
                f"{key[:40]!r} is not a key of a {_KEYS[kind][0]} line",
                f"Did you mean {spelling[near[0]]}?" if near else f"Use {', '.join(_KEYS[kind])}.",
            )


def _lists(line: Statement) -> tuple[str, str]:
    """A line's own nodes and its child switches, as hostlists."""
    nodes, children = line.settings.get("nodes", ""), line.settings.get("switches", "")
    if line.settings.get("level", "0") != "0":
        if not children:
            raise line.error("a switch above Level=0 lists no Switches", _CUT_SHORT)
        return "", children  # here Nodes only repeats those of the leaves below
    if nodes and children:
        raise line.error(
            "a switch has both Nodes and Switches",
            "Move the nodes to a leaf switch of their own, and list that under Switches.",
        )
    return nodes, children


def _switches(lines: Sequence[Statement]) -> dict[str, Switch]:
    lists = [_lists(line) for line in lines]
    hosts = _expand(lines, [nodes for nodes, _ in lists], hosts=True)
    children = _expand(lines, [below for _, below in lists], hosts=False)
    switches: dict[str, Switch] = {}
    for line, nodes, below in zip(lines, hosts, children, strict=True):
        name = next(iter(line.settings.values()))
        if not (_NAME.fullmatch(name) and name.isprintable()):
            raise line.error(
                f"{name[:60]!r} is not the name of one switch or block",
                "Give each its own line, and a name with no blanks, commas or brackets.",
            )
        if earlier := switches.get(name):
            other = "" if earlier.file == line.file else f" of {earlier.file}"
            raise line.error(
                f"{name} is defined twice, first on {earlier.place}{other}",
                "Rename one of them, or join the two lines.",
            )
        switches[name] = Switch(name, nodes, below, line.file, f"line {line.line}")
    return switches


def _expand(lines: Sequence[Statement], texts: Sequence[str], *, hosts: bool) -> list[list[str]]:
    """The names of each line's hostlist. All are counted before any is built."""
    sizes = {"": 0}
    names: dict[str, list[str]] = {"": []}
    total = 0
    try:
        for line, text in zip(lines, texts, strict=True):  # noqa: B007 - locates the error
            if text not in sizes:
                sizes[text] = hostlist.count(text)
            total += sizes[text]
            if total > hostlist.MAX_NAMES:
                raise InputError(
                    f"the file lists more than {hostlist.MAX_NAMES:,} "
                    + ("nodes" if hosts else "links between switches"),
                    remedy="Check its ranges for a digit too many.",
                )
        for line, text in zip(lines, texts, strict=True):  # noqa: B007
            if text not in names:
                names[text] = hostlist.expand(text, hosts=hosts)
    except InputError as error:
        raise line.error(error.problem, error.remedy) from None
    return [names[text] for text in texts]


def _block_sizes(lines: Sequence[Statement]) -> list[int]:
    if not lines:
        return []
    if len(lines) > 1:
        raise lines[1].error("BlockSizes is set twice", "Keep one line, with every size on it.")
    parts = [part.strip() for part in lines[0].settings["blocksizes"].split(",")]
    remedy = "Write the base size and then power-of-two multiples of it, as in BlockSizes=18,36,72."
    if len(parts) > MAX_TIERS or not all(re.fullmatch("0*[1-9][0-9]{0,8}", p) for p in parts):
        raise lines[0].error(f"BlockSizes is not a list of up to {MAX_TIERS} node counts", remedy)
    sizes = [int(part.lstrip("0")) for part in parts]
    for smaller, larger in pairwise(sizes):
        ratio, rest = divmod(larger, smaller)
        if rest or ratio < 2 or ratio.bit_count() != 1:
            raise lines[0].error(
                f"block size {larger} is not {smaller} times a power of two", remedy
            )
    return sizes


def _block_cluster(blocks: Sequence[Switch], sizes: Sequence[int]) -> Cluster:
    """Blocks are leaves, and each larger size gathers runs of them in the file's order."""
    paths: dict[str, tuple[str, ...]] = {block.name: (block.name,) for block in blocks}
    for below, size in pairwise(sizes):
        if below // sizes[0] >= len(blocks):
            break  # the tier below already holds every block
        span = size // sizes[0]
        for start in range(0, len(blocks), span):
            run = blocks[start : start + span]
            for block in run:
                paths[block.name] += (f"[{run[0].name}..{run[-1].name}]/{size}",)
    cluster = leaf_cluster(blocks, paths)
    # Sites use blocks for NVLink racks and for plain leaf switches alike.
    note = "Blocks are read as leaf switches: the file does not say that NVLink joins their nodes."
    return replace(cluster, warnings=(*cluster.warnings, note))
