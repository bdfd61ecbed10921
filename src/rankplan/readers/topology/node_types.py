"""Joins what several files say about the inside of nodes."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from rankplan.catalog import find_gpu
from rankplan.spec.cluster import GpuSlot, NodeType

T = TypeVar("T", GpuSlot, NodeType)


def _filled(first: T, second: T) -> T:
    unknown = (key for key in first.__struct_fields__ if getattr(first, key) in (None, ()))
    gaps = {key: getattr(second, key) for key in unknown if getattr(second, key) is not None}
    return replace(first, **gaps)


def _detail(kind: NodeType) -> tuple[bool, ...]:
    slots = kind.gpus
    near, cores = any(slot.nearest_nics for slot in slots), any(slot.cpus for slot in slots)
    return near, kind.nvlink_islands is not None, any(s.numa is not None for s in slots), cores


def _product(kind: NodeType) -> object:
    return kind.gpu and (find_gpu(kind.gpu) or kind.gpu)


def may_be_one(first: NodeType, second: NodeType) -> bool:
    """Whether two descriptions may be of the same node. A name that we cannot place is no proof."""
    products = [find_gpu(kind.gpu) if kind.gpu else None for kind in (first, second)]
    return len(first.gpus) == len(second.gpus) and (None in products or products[0] == products[1])


def combined(first: NodeType, second: NodeType) -> NodeType:
    """The fuller description, with the other's facts where it has none."""
    fuller, other = sorted((first, second), key=_detail, reverse=True)
    slots = tuple(map(_filled, fuller.gpus, other.gpus))
    named = next((kind.gpu for kind in (fuller, other) if kind.gpu and find_gpu(kind.gpu)), None)
    return _filled(replace(fuller, gpus=slots, gpu=named or fuller.gpu), other)


def distinct_kinds(described: Iterable[tuple[str, NodeType]]) -> list[NodeType]:
    """From (format, type) pairs. Two tools may show one node; one tool twice shows two kinds."""
    kinds: list[tuple[set[str], NodeType]] = []
    for source, kind in dict.fromkeys(described):
        for at, (sources, known) in enumerate(kinds):
            if source not in sources and may_be_one(known, kind):
                kinds[at] = sources | {source}, combined(known, kind)
                break
        else:
            kinds.append(({source}, kind))
    return list(dict.fromkeys(kind for _, kind in kinds))


def with_interior(
    own: NodeType | None, kinds: Sequence[NodeType], peers: Iterable[NodeType | None]
) -> NodeType | None:
    """A node takes a kind that names no node only if no other could be meant."""
    if own is None:
        return kinds[0] if len(kinds) == 1 else None
    fitting = [kind for kind in kinds if may_be_one(own, kind)]
    if len(fitting) != 1:
        return own
    rivals = {
        _product(peer) for peer in peers if peer and peer.gpu and may_be_one(peer, fitting[0])
    }
    return combined(own, fitting[0]) if len(rivals) < 2 else own
