"""What `scontrol show topology` adds to topology.conf: larger blocks, and signs of a cut line."""

import re
from collections.abc import Mapping, Sequence
from functools import cache

from rankplan import hostlist
from rankplan.errors import InputError
from rankplan.readers.topology.fabric import MAX_TIERS, Switch
from rankplan.readers.topology.slurm_config import CUT_SHORT, Statement
from rankplan.readers.topology.slurm_switches import expand_lists, run_name


def check_node_counts(lines: Sequence[Statement], switches: Mapping[str, Switch]) -> None:
    """An upper switch repeats the nodes below it, so it shows when some of them are lost.

    It may list fewer, as leaves keep the names that slurm.conf does not know.
    """
    count = cache(hostlist.count)

    @cache
    def most(name: str) -> int:
        return len(switches[name].nodes) + sum(map(most, switches[name].children))

    for line, switch in zip(lines, switches.values(), strict=True):
        if switch.children and (nodes := line.settings.get("nodes")):
            try:
                listed = count(nodes)
            except InputError as error:
                raise line.error(error.problem, error.remedy) from None
            if listed > most(switch.name):
                raise line.error(
                    f"{switch.name} lists {listed:,} nodes but the switches under it hold "
                    f"{most(switch.name):,}, so a line is cut short",
                    CUT_SHORT,
                )


def check_block_lines(lines: Sequence[Statement]) -> None:
    """Since Slurm 24.11 every line ends in BlockSize, and a cut one does not."""
    if not any("blockindex" in line.settings for line in lines):
        return
    sized = any("blocksize" in line.settings or line.kind == "aggregatedblock" for line in lines)
    last = "BlockSize" if sized else "BlockIndex"
    for line in lines:
        if not re.fullmatch("[0-9]{1,9}", line.settings.get(last.lower(), "")):
            raise line.error(f"the line is cut short: it has no number for {last}", CUT_SHORT)


def aggregated_paths(
    blocks: Sequence[Switch], lines: Sequence[Statement]
) -> dict[str, tuple[str, ...]]:
    """Each block with those that hold it. An AggregatedBlock is named by a list of its blocks."""
    position = {block.name: number for number, block in enumerate(blocks)}
    paths: dict[str, tuple[str, ...]] = {name: (name,) for name in position}
    members = expand_lists(lines, [line.settings["aggregatedblock"] for line in lines], hosts=False)
    held: dict[str, int] = dict.fromkeys(position, 1)
    for line, listed in sorted(zip(lines, members, strict=True), key=lambda pair: _size(pair[0])):
        if unknown := [name for name in listed or [""] if name not in position]:
            raise line.error(f"no line defines the block {unknown[0]!r}", CUT_SHORT)
        run = sorted(set(listed), key=position.__getitem__)
        name = run_name(run[0], run[-1], _size(line))
        tops = {paths[block][-1] for block in run}
        if name in held or sum(map(held.__getitem__, tops)) != len(run):
            raise line.error("this AggregatedBlock overlaps another", "Remove one of them.")
        held[name] = len(run)
        for block in run:
            paths[block] += (name,)
            if len(paths[block]) > MAX_TIERS:
                raise line.error(f"blocks nest more than {MAX_TIERS} deep", "Keep fewer sizes.")
    return paths


def _size(line: Statement) -> int:
    size = line.settings.get("blocksize", "")
    if not re.fullmatch("[0-9]{1,9}", size):
        raise line.error("the line is cut short: it has no number for BlockSize", CUT_SHORT)
    return int(size)
