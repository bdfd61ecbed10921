import re
from pathlib import Path

XML = (Path(__file__).parent / "files" / "nccl.xml").read_text()


def test_dump(read):
    (node,) = read(XML).node_types
    assert [(g.numa, g.cpus, g.nic_distance) for g in node.gpus] == [
        (0, "0-3", "PIX"),
        (0, "0-3", "PXB"),
        (1, "32-33", "SYS"),
    ]
    assert {g.nearest_nics for g in node.gpus} == {("mlx5_0", "mlx5_1")}
    assert (node.nvlink_islands, node.nvlink_kind) == (((0, 1, 2),), "switch")


def test_skeleton_names_nics_by_address_and_leaves_nvlink_unknown(read):
    (node,) = read(re.sub("<(gpu|nic).*", "", XML)).node_types
    assert (len(node.gpus), node.nics, node.nvlink_kind) == (3, ("0000:13:00.0",), None)


def test_links_to_a_cpu_join_no_gpus(read):
    (node,) = read(XML.replace("0x068000", "0x068001")).node_types
    assert (node.nvlink_islands, node.nvlink_kind) == (((0,), (1,), (2,)), "none")


def test_part_of_a_node_is_renumbered_with_a_warning(read):
    cluster = read(XML.replace('dev="0"', 'dev="5"'))
    assert [g.nic_distance for g in cluster.node_types[0].gpus] == ["PXB", "SYS", "PIX"]
    assert "renumbered" in cluster.warnings[0]
