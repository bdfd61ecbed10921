from pathlib import Path

import pytest

from rankplan.errors import InputError
from rankplan.spec.cluster import GpuSlot

MATRIX = (Path(__file__).parent / "files" / "matrix.txt").read_text()


def matrix(tails, link=lambda a, b: "SYS", titles="CPU Affinity\tNUMA Affinity\tGPU NUMA ID"):
    gpus = range(len(tails))
    lines = ["\t".join(["", *(f"GPU{a}" for a in gpus), titles])]
    for a, tail in enumerate(tails):
        lines.append("\t".join([f"GPU{a}", *(" X " if a == b else link(a, b) for b in gpus), tail]))
    return "\n".join(lines) + "\n"


def test_reads_islands_affinity_and_nearest_nics(read):
    cluster = read(MATRIX)
    (node,) = cluster.node_types
    assert (cluster.nodes, cluster.warnings) == ((), ())
    assert (node.nvlink_islands, node.nvlink_kind) == (((0, 1), (2,)), "pairs")
    assert node.gpus[0].nearest_nics == node.nics == ("mlx5_bond_0", "mlx5_3")
    assert node.gpus[1] == GpuSlot(
        index=1, numa=2, cpus="0-7,16-23", nearest_nics=("mlx5_3",), nic_distance="PIX"
    )


@pytest.mark.parametrize(
    ("gpus", "link", "kind", "islands"),
    [
        (8, lambda a, b: "NV8", "switch", 1),
        (4, lambda a, b: "NV12", "switch", 1),
        (4, lambda a, b: "NV6", "mesh", 1),
        (8, lambda a, b: "NV2" if (a ^ b).bit_count() == 1 else "SYS", "mesh", 1),
        (8, lambda a, b: "NV6" if a // 4 == b // 4 else "SYS", "mesh", 2),
        (4, lambda a, b: "NV4" if a ^ b == 2 else "PHB", "pairs", 2),
        (2, lambda a, b: "SOC", "none", 2),
    ],
)
def test_kind_of_nvlink(read, gpus, link, kind, islands):
    (node,) = read(matrix(["0-7"] * gpus, link, "CPU Affinity")).node_types
    assert (node.nvlink_kind, len(node.nvlink_islands)) == (kind, islands)


@pytest.mark.parametrize("tab", ["\t", "  "])
@pytest.mark.parametrize(
    ("tail", "cpus", "numa"),
    [
        ("0-7\tN/A\t\tN/A", "0-7", None),
        ("0-7\t\t\tN/A", "0-7", None),
        ("0-7\t1", "0-7", 1),
        ("\t1\t\tN/A", None, 1),
        ("\t\t\tN/A", None, None),
        ("0-63\t1,20-23\t\t19", "0-63", 1),
        ("\t1,20-23\t\t19", None, 1),
        ("0-0,2-2,4-4,6-6,8-8\t0\t\tN/A", "0,2,4,6,8", 0),
    ],
)
def test_affinity_columns_may_be_empty(read, tab, tail, cpus, numa):
    (gpu,) = read(matrix([tail]).replace("\t", tab)).node_types[0].gpus
    assert (gpu.cpus, gpu.numa) == (cpus, numa)


@pytest.mark.parametrize("cpus", ["1,3,5,7,9,11", "0-15,", "0-15,32-4", "0-15,...", ""])
def test_partial_cpu_lists_are_not_bound_from(read, cpus):
    cluster = read(matrix(["16-19\t0\t\tN/A", f"{cpus}\t1\t\tN/A"]))
    assert [(gpu.cpus, gpu.numa) for gpu in cluster.node_types[0].gpus] == [(None, 0), (None, 1)]
    assert "no cores are taken" in cluster.warnings[0]


@pytest.mark.parametrize(
    "text",
    [
        MATRIX.replace("\tGPU0", "\t[4mGPU0").replace("NUMA ID", "NUMA ID[0m"),
        "".join(f"node7: {line}\n" for line in MATRIX.splitlines()),
        MATRIX.replace("\n", "\n\n"),
        f"GPU Topology:\n{MATRIX}\nGPU0 GPU1\nGPU0 X OK\nGPU1 OK X\n",
        MATRIX + MATRIX,
    ],
    ids=["lost escape", "pdsh", "double spaced", "bug report", "twice"],
)
def test_pastes_read_like_the_clean_output(read, text):
    assert read(text) == read(MATRIX)


def test_without_a_nic_legend_labels_are_kept_with_a_warning(read):
    cluster = read(MATRIX.split("NIC Legend")[0])
    assert cluster.node_types[0].nics == ("NIC0", "NIC1")
    assert "legend is missing" in cluster.warnings[0]


def test_a_pci_only_matrix_leaves_nvlink_unknown(read):
    cluster = read(matrix(["0-7\t0\tN/A"] * 2) + "Legend:\n SYS = far\n PIX = near\n")
    assert cluster.node_types[0].nvlink_islands is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (MATRIX[: MATRIX.index("\nGPU2")], "line 3: .*row of GPU2 is missing"),
        (MATRIX[: MATRIX.index("\nNIC0")], "line 4: .*row of NIC0 is missing"),
        (MATRIX[: MATRIX.index("\tNODE")], "line 3: .*cut short: 3 of 5"),
        (MATRIX[: MATRIX.index("  NIC1:")], "line 10: .*does not name NIC1"),
        (MATRIX[MATRIX.index("\n") :], "line 2: .*no header"),
        (MATRIX.replace("GPU1\tNV4", "GPU1\tNV2"), "line 3: .*not symmetric.* line 2"),
        (MATRIX.replace("GPU1\tNV4", "GPU1\tX"), "line 3: .*X in its own column"),
        (MATRIX.replace("GPU1\tNV4", "GPU1\tOK"), "line 3: .*'OK' under GPU0"),
        (MATRIX.replace("\nGPU1", "\nGPU0"), "line 3: .*row of GPU1 is missing"),
        (MATRIX.replace("\tNIC1", "", 1), "line 2: .*more links than"),
        (MATRIX.replace("\tGPU1", "\tGPU5", 1), "line 1: .*where GPU1 belongs"),
        (MATRIX.replace("8-15", "many"), "line 4: .*CPU Affinity of GPU2"),
        (MATRIX.replace("mlx5_3", "$(id)"), "line 11: .*not a NIC's name"),
        (matrix(["0-7\t0\tN/A", "8-1"]).rstrip(), "line 3: .*cut short in its affinity"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_faults_name_the_line_and_the_cause(read, text, cause):
    with pytest.raises(InputError, match=f"file0: {cause}"):
        read(text)
