"""The speed of each link: as the job gives it, or else from the catalogue."""

from msgspec.structs import replace

from rankplan.catalog import System
from rankplan.readers.hardware.gpu import GpuChoice
from rankplan.readers.hardware.interior import Interior
from rankplan.readers.hardware.notes import Notes
from rankplan.readers.hardware.section import ClusterSection, LinkSection, LinksSection
from rankplan.spec.hardware import Link
from rankplan.spec.value import Default
from rankplan.units import BITS_PER_BYTE


def links_in_node(
    links: LinksSection, choice: GpuChoice, interior: Interior
) -> tuple[Link, Link, Notes]:
    """The link inside an island, and the one between islands."""
    entry = choice.entry
    if not interior.has_nvlink:
        key = "pcie" if links.pcie else "intra_node"
        pcie, notes = _overlay(key, links.pcie or links.intra_node, entry.pcie)
        return pcie, pcie, notes
    usual = entry.nvlink or entry.pcie
    if interior.mesh_share < 1:
        usual = replace(
            usual,
            bandwidth_gb_s=usual.bandwidth_gb_s * interior.mesh_share,
            basis=f"{usual.basis}; the GPUs in use have {interior.mesh_share:.0%} of the mesh",
        )
    intra_node, notes = _overlay("intra_node", links.intra_node, usual)
    if links.intra_node and not links.pcie:
        return intra_node, intra_node, notes
    pcie, pcie_notes = _overlay("pcie", links.pcie, entry.pcie)
    return intra_node, pcie, notes + (pcie_notes if len(interior.islands) > 1 else ())


def line_rate_gbps(
    section: ClusterSection, choice: GpuChoice, system: System | None, gpus_per_node: int
) -> float:
    usual = system or choice.entry
    # NICs come with GPUs, so part of a node has that part of its network.
    per_gpu_gbps = usual.network_gbps_per_node / usual.gpus_per_node
    return section.network_gbps_per_node or per_gpu_gbps * gpus_per_node


def link_between_nodes(
    section: ClusterSection, choice: GpuChoice, system: System | None, gpus_per_node: int
) -> tuple[Link, Notes]:
    given = section.links.inter_node if section.links else None
    usual = system or choice.entry
    line_gbps = line_rate_gbps(section, choice, system, gpus_per_node)
    notes: Notes = ()
    if section.network_gbps_per_node is None and not (given and given.bandwidth_gb_s):
        like = f"in {system.name}" if system else f"is usual for {choice.entry.gpu.name}"
        why = f"{line_gbps / gpus_per_node:g} Gb/s a GPU, as {like}"
        notes = (Default("cluster.network_gbps_per_node", f"{line_gbps:g}", why),)
    network = usual.network
    assumed = Link(
        line_gbps / BITS_PER_BYTE / gpus_per_node * network.efficiency,
        network.latency_us,
        basis=f"{network.efficiency:.0%} of a GPU's share of {line_gbps:g} Gb/s; {network.basis}",
    )
    link, link_notes = _overlay("inter_node", given, assumed)
    return link, notes + link_notes


def _overlay(name: str, given: LinkSection | None, assumed: Link) -> tuple[Link, Notes]:
    key = f"cluster.links.{name}"
    bandwidth, latency = (given.bandwidth_gb_s, given.latency_us) if given else (None, None)
    if bandwidth is not None and latency is not None:
        return Link(bandwidth, latency, basis="given in the job"), ()
    if bandwidth is not None:
        basis = f"bandwidth given in the job; latency as for: {assumed.basis}"
        default = Default(f"{key}.latency_us", f"{assumed.latency_us:g}", assumed.basis)
        return replace(assumed, bandwidth_gb_s=bandwidth, basis=basis), (default,)
    if latency is not None:
        basis = f"latency given in the job; bandwidth: {assumed.basis}"
        default = Default(f"{key}.bandwidth_gb_s", f"{assumed.bandwidth_gb_s:.4g}", assumed.basis)
        return replace(assumed, latency_us=latency, basis=basis), (default,)
    return assumed, (assumed_link(name, assumed),)


def assumed_link(name: str, link: Link) -> Default:
    figures = f"{link.bandwidth_gb_s:.4g} GB/s, {link.latency_us:g} µs"
    return Default(f"cluster.links.{name}", figures, link.basis)
