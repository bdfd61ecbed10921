"""How many GPUs of which product a Kubernetes node has."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from rankplan.catalog import find_system
from rankplan.errors import InputError
from rankplan.readers.topology.interior import MAX_GPUS_PER_NODE
from rankplan.readers.topology.kubernetes_objects import KubeNode

_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu")
_CLOUD_COUNTS = (
    "cloud.google.com/gke-accelerator-count",
    "karpenter.k8s.aws/instance-gpu-count",
    "eks.amazonaws.com/instance-gpu-count",
)
_PRODUCTS = (
    "nvidia.com/gpu.product",
    "amd.com/gpu.product-name",
    "beta.amd.com/gpu.product-name",
    "cloud.google.com/gke-accelerator",
)
_VAGUE_PRODUCTS = (
    "karpenter.k8s.aws/instance-gpu-name",
    "eks.amazonaws.com/instance-gpu-name",
    "k8s.amazonaws.com/accelerator",
)
_INSTANCE_TYPES = ("node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type")
_GPU_KEY = r"gpu|accelerator|nvidia\.com/mig-|pci-(?:\w+_)?(?:10de|1002)"
# The GPU families of AWS, Google, Azure and OCI, and the names that other clouds give theirs.
_GPU_INSTANCE = r"(?i)^(?:[pg]r?\d|u-p\d|a\d[a-z]?-|ml\.[pg]|standard_n)|gpu|[abhlv]\d{2,3}(?!\d)"


class Gpus(NamedTuple):
    number: int | None
    product: str | None


def gpus_of(node: KubeNode) -> Gpus:
    """What the node's labels and resources say. A number of None is unknown."""
    labels = node.labels
    instance = _first(labels, _INSTANCE_TYPES)
    system = find_system(instance) if instance else None
    product = _first(labels, _PRODUCTS) or (system and system.gpu)
    product = product or _first(labels, _VAGUE_PRODUCTS)
    count = (
        _count(labels, ("nvidia.com/gpu.count",))  # first, as time slicing multiplies the resource
        or _count(node.status.capacity, _RESOURCES)
        or _count(node.status.allocatable, _RESOURCES)
        or _count(labels, _CLOUD_COUNTS)
        or (system.gpus_per_node if system else None)
    )
    if count and count > MAX_GPUS_PER_NODE:
        raise InputError(
            f"it has {count:,} GPUs, above the limit of {MAX_GPUS_PER_NODE:,}",
            remedy="Label it nvidia.com/gpu.count with the number of physical GPUs.",
        )
    return Gpus(count, product.removesuffix("-SHARED") if product else None)


def surely_has_none(node: KubeNode, *, others_have: bool) -> bool:
    """No resource is not proof enough: a GPU node shows none until its device plugin runs."""
    if not node.status.capacity:
        return False
    keys = [key for key, value in node.labels.items() if value != "false"]
    keys += [*node.status.capacity, *(taint.key or "" for taint in node.spec.taints or ())]
    if re.search(_GPU_KEY, " ".join(keys)):
        return False
    instance = _first(node.labels, _INSTANCE_TYPES)
    if instance and re.search(r"\d", instance):  # k3s and RKE2 put their own name here
        return not re.search(_GPU_INSTANCE, instance)
    return others_have


def has_failed_gpus(node: KubeNode) -> bool:
    offered = node.status.allocatable
    if not offered or not any(key in offered for key in _RESOURCES):
        return False
    return _count(offered, _RESOURCES) < _count(node.status.capacity, _RESOURCES)


def _first(labels: Mapping[str, str], keys: tuple[str, ...]) -> str | None:
    return next(filter(None, map(labels.get, keys)), None)


def _count(values: Mapping[str, str | int | None] | None, keys: tuple[str, ...]) -> int:
    for key in keys:
        text = str((values or {}).get(key) or 0)
        if not re.fullmatch("[0-9]{1,9}k?", text):
            raise InputError(f"{key} is {text[:40]!r}, not a count", remedy="Give a whole number.")
        if count := int(text.replace("k", "000")):
            return count
    return 0
