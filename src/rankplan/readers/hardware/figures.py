"""The figures that a job is costed at: those of one kind of node, or the weakest of several."""

from collections.abc import Sequence
from operator import attrgetter

from msgspec.structs import replace

from rankplan.catalog import System
from rankplan.readers.hardware.gpu import GpuChoice
from rankplan.readers.hardware.interior import Interior, Islands
from rankplan.readers.hardware.links import assumed_link, link_between_nodes, links_in_node
from rankplan.readers.hardware.notes import Notes
from rankplan.readers.hardware.section import ClusterSection, LinksSection
from rankplan.spec.hardware import Gpu, Link
from rankplan.spec.value import Default, Value

_OLDEST_FIRST = (None, "volta", "ampere", "ada", "cdna3", "hopper", "blackwell")
_RATES = ("bf16_tflops", "fp8_tflops", "hbm_gb_s")
_LINKS = ("intra_node", "pcie", "inter_node")


class Figures(Value, frozen=True, kw_only=True):
    gpu: Gpu
    islands: Islands
    full_mesh: bool
    has_nvlink: bool
    intra_node: Link
    pcie: Link
    inter_node: Link
    notes: Notes


def figures_of(
    section: ClusterSection, choice: GpuChoice, interior: Interior, system: System | None
) -> Figures:
    intra_node, pcie, link_notes = links_in_node(section.links or LinksSection(), choice, interior)
    inter_node, network_notes = link_between_nodes(section, choice, system, len(interior.gpus))
    return Figures(
        gpu=choice.gpu,
        islands=interior.islands,
        full_mesh=interior.full_mesh,
        has_nvlink=interior.has_nvlink,
        intra_node=intra_node,
        pcie=pcie,
        inter_node=inter_node,
        notes=link_notes + network_notes,
    )


def weakest(kinds: Sequence[Figures]) -> Figures:
    """Ranks wait for each other, so the least of each figure sets the pace."""
    gpus = list(dict.fromkeys(kind.gpu for kind in kinds))
    islands = common_islands([kind.islands for kind in kinds])
    if len(gpus) == 1 and all(kind.islands == kinds[0].islands for kind in kinds):
        return kinds[0]
    gpu = _weakest_gpu(gpus)
    links = {key: _slowest([getattr(kind, key) for kind in kinds]) for key in _LINKS}
    widest = max(map(len, islands))
    costed = f"{gpu.memory_gib:.2f} GiB"
    costed += f", {gpu.bf16_tflops:g} TFLOPS" if gpu.bf16_tflops else ""
    costed += f", NVLink among {widest} GPUs" if widest > 1 else ", no NVLink"
    why = "the smallest memory and the slowest rates and links of the kinds of node in use"
    # A link that the job gives in full is no assumption, and has no note.
    assumed = [note.key for kind in kinds for note in kind.notes if isinstance(note, Default)]
    notes: Notes = (
        Default("cluster.mix_gpus", f"costed at {costed}", why),
        *(
            assumed_link(key, link)
            for key, link in links.items()
            if any(each.startswith(f"cluster.links.{key}") for each in assumed)
        ),
        f"The job mixes kinds of node ({gpu.name}), and all are costed at {why}: {costed}.",
    )
    return Figures(
        gpu=gpu,
        islands=islands,
        full_mesh=widest > 1 and any(kind.full_mesh for kind in kinds),
        has_nvlink=all(kind.has_nvlink for kind in kinds),
        notes=notes,
        **links,
    )


def common_islands(wirings: Sequence[Islands]) -> Islands:
    """The GPUs that share NVLink in every wiring."""
    homes = [{gpu: at for at, island in enumerate(each) for gpu in island} for each in wirings]
    together: dict[tuple[int | None, ...], list[int]] = {}
    for gpu in sorted(homes[0]):
        together.setdefault(tuple(home.get(gpu) for home in homes), []).append(gpu)
    return tuple(map(tuple, together.values()))


def _weakest_gpu(gpus: Sequence[Gpu]) -> Gpu:
    if len(gpus) == 1:
        return gpus[0]
    rates = {key: [getattr(gpu, key) for gpu in gpus] for key in _RATES}
    return Gpu(
        name=" + ".join(sorted({gpu.name for gpu in gpus})),
        memory_gib=min(gpu.memory_gib for gpu in gpus),
        generation=min((gpu.generation for gpu in gpus), key=_OLDEST_FIRST.index),
        source="the least of each figure among the job's GPUs",
        **{key: None if None in each else min(each) for key, each in rates.items()},
    )


def _slowest(links: Sequence[Link]) -> Link:
    narrowest = min(links, key=attrgetter("bandwidth_gb_s"))
    return replace(narrowest, latency_us=max(link.latency_us for link in links))
