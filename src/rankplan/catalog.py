"""The GPUs and systems that are known by name, read from the package's data files."""

import re
import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

import msgspec

from rankplan.spec.hardware import Gpu, Link
from rankplan.spec.value import Value
from rankplan.units import GIB, MIB

_USUAL_NETWORK = "rdma"
# Words of a product name that never tell two GPUs apart.
_FILLER = frozenset({"nvidia", "amd", "tesla", "instinct", "hbm", "hgx", "gpu"})


class Network(Value, frozen=True):
    """A kind of network between nodes, whatever its line rate."""

    efficiency: float  # the share of the line rate that a long collective reaches
    latency_us: float
    basis: str


class GpuEntry(Value, frozen=True, kw_only=True):
    """A GPU, and the node that it usually comes in."""

    gpu: Gpu
    gpus_per_node: int
    nvlink_gpus: int  # in one NVLink domain: 1 for none, more than a node's for a rack
    full_mesh: bool
    nvlink: Link | None  # also set where a bridge is optional
    pcie: Link
    network_gbps_per_node: float
    network: Network
    second_hand: tuple[str, ...] = ()  # the fields that no data sheet or log confirms

    @property
    def intra_node(self) -> Link:
        return self.nvlink if self.nvlink and self.nvlink_gpus > 1 else self.pcie


class System(Value, frozen=True, kw_only=True):
    """What is bought or rented as one unit: a node, or a rack of them."""

    name: str
    aliases: tuple[str, ...]
    gpu: str  # a key of gpus()
    nodes: int
    gpus_per_node: int
    network_gbps_per_node: float
    network: Network


class _GpuRow(Value, frozen=True, kw_only=True, forbid_unknown_fields=True):
    aliases: tuple[str, ...]
    qualifiers: frozenset[str]
    generation: str
    memory_mib: int
    bf16_tflops: float
    fp8_tflops: float | None = None
    hbm_gb_s: float
    gpus_per_node: int
    nvlink_gpus: int
    full_mesh: bool = False
    nvlink: str | None = None
    pcie: str
    network_gbps_per_node: float
    second_hand: tuple[str, ...] = ()
    source: str


class _GpuFile(Value, frozen=True):
    unmeasured_nvlink_share: float
    link: dict[str, Link]
    gpu: dict[str, _GpuRow]


class _SystemRow(Value, frozen=True, kw_only=True, forbid_unknown_fields=True):
    aliases: tuple[str, ...] = ()
    gpu: str
    nodes: int = 1
    network: str = _USUAL_NETWORK
    network_gbps_per_node: float | None = None


class _SystemFile(Value, frozen=True):
    network: dict[str, Network]
    system: dict[str, _SystemRow]


def data_file(name: str) -> dict[str, Any]:
    """The content of the package's data/NAME.toml."""
    return tomllib.loads((files("rankplan") / "data" / f"{name}.toml").read_text("utf-8"))


@cache
def gpus() -> dict[str, GpuEntry]:
    """Every GPU by its name. The result is shared: do not change it."""
    return {name: _entry(name, row) for name, row in _gpu_file().gpu.items()}


@cache
def systems() -> dict[str, System]:
    """Every system by its name. The result is shared: do not change it."""
    return {name: _system(name, row) for name, row in _system_file().system.items()}


def find_gpu(text: str) -> GpuEntry | None:
    """The GPU that a name, an alias or a product name means.

    Every word must be accounted for, so "H200 NVL" is not taken for the SXM part, and "a100",
    which leaves the memory open, matches nothing.
    """
    if text in gpus():
        return gpus()[text]
    words = _words(text)
    for name, row in _gpu_file().gpu.items():
        for alias in map(_words, row.aliases):
            if alias <= words <= alias | row.qualifiers | _words(name) | _FILLER:
                return gpus()[name]
    return None


def is_another_gpu(product: str, name: str) -> bool:
    """Whether a driver's name for a GPU surely means another than the built-in one of this name."""
    if entry := find_gpu(product):
        return entry.gpu.name != name
    # One that is not built in still shows its model number, unless the driver knows none.
    return bool(re.search(r"\d", product)) and name.partition("-")[0] not in _words(product)


def find_system(text: str) -> System | None:
    """The system that a name or an alias means, in any case and with any separator."""
    name = re.sub(r"[\s_-]+", "-", text.strip().lower())
    return next((one for one in systems().values() if name in (one.name, *one.aliases)), None)


def unmeasured_nvlink_share() -> float:
    """The share of its data-sheet NVLink rate that a GPU with no measurements is given."""
    return _gpu_file().unmeasured_nvlink_share


def _words(text: str) -> frozenset[str]:
    plain = re.sub(r"(sxm|hbm)\d+e?", r"\1", text.lower())
    plain = re.sub(r"\b(\d+) ?gb?\b", r"\1gb", plain.replace("_", " "))
    return frozenset(re.findall(r"[a-z0-9]+", plain))


def _entry(name: str, row: _GpuRow) -> GpuEntry:
    links = _gpu_file().link
    doubts = f" (second-hand: {', '.join(row.second_hand)})" if row.second_hand else ""
    return GpuEntry(
        gpu=Gpu(
            name=name,
            memory_gib=row.memory_mib * MIB / GIB,
            generation=row.generation,
            bf16_tflops=row.bf16_tflops,
            fp8_tflops=row.fp8_tflops,
            hbm_gb_s=row.hbm_gb_s,
            source=row.source + doubts,
        ),
        gpus_per_node=row.gpus_per_node,
        nvlink_gpus=row.nvlink_gpus,
        full_mesh=row.full_mesh,
        nvlink=links[row.nvlink] if row.nvlink else None,
        pcie=links[row.pcie],
        network_gbps_per_node=row.network_gbps_per_node,
        network=_system_file().network[_USUAL_NETWORK],
        second_hand=row.second_hand,
    )


def _system(name: str, row: _SystemRow) -> System:
    usual = gpus()[row.gpu]
    return System(
        name=name,
        aliases=row.aliases,
        gpu=row.gpu,
        nodes=row.nodes,
        gpus_per_node=usual.gpus_per_node,
        network_gbps_per_node=row.network_gbps_per_node or usual.network_gbps_per_node,
        network=_system_file().network[row.network],
    )


@cache
def _gpu_file() -> _GpuFile:
    return msgspec.convert(data_file("gpus"), _GpuFile)


@cache
def _system_file() -> _SystemFile:
    return msgspec.convert(data_file("systems"), _SystemFile)
