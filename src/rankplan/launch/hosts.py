"""A placement as launchers see it: named hosts, their GPUs and their NICs."""

import re
from collections.abc import Sequence

from rankplan.hostlist import check_host_name, natural_key
from rankplan.launch.program import Environment, Host, Program, TrainingRun
from rankplan.spec.job import Launch
from rankplan.spec.placement import Binding, Placement
from rankplan.spec.plan import Outcome

# Column titles and IP interfaces. As an exact list they would match nothing, and NCCL would
# quietly fall back to sockets.
_NOT_AN_RDMA_DEVICE = re.compile(
    r"NIC\d+|(eth|ib|bond)\d+|en[opsP].*|hsi\d+|[0-9a-f]{4}:[0-9a-f:.]+"
)


def placement_of(outcome: Outcome) -> Placement:
    if outcome.placement is None:
        raise TypeError("a launch needs a placement")
    return outcome.placement


def bindings_by_host(outcome: Outcome) -> dict[str, tuple[Binding, ...]]:
    """In rank order."""
    return dict(zip(outcome.record.placement.hosts, outcome.bindings, strict=True))


def describe_host(name: str, bindings: Sequence[Binding], launch: Launch, *, alone: bool) -> Host:
    gpus = tuple(sorted(binding.gpu for binding in bindings))
    return Host(check_host_name(name), gpus, node_environment(bindings, launch.env, alone=alone))


def node_environment(
    bindings: Sequence[Binding], given: Environment, *, alone: bool
) -> Environment:
    """`alone` is for ranks that have no peer on another node, and so need no NIC."""
    # Ascending, since NCCL has returned wrong results on a permuted list.
    gpus = sorted(binding.gpu for binding in bindings)
    env = [("CUDA_DEVICE_ORDER", "PCI_BUS_ID"), ("CUDA_VISIBLE_DEVICES", ",".join(map(str, gpus)))]
    nics = sorted({binding.nic or "" for binding in bindings}, key=natural_key)
    named = all(nic and not _NOT_AN_RDMA_DEVICE.fullmatch(nic) for nic in nics)
    if named and not alone and "NCCL_IB_HCA" not in dict(given):
        # Without the "=", mlx5_1 also selects mlx5_10.
        env.append(("NCCL_IB_HCA", "=" + ",".join(nics)))
    return tuple(env)


def training_run(
    outcome: Outcome, program: Program, launch: Launch, files: tuple[tuple[str, str], ...] = ()
) -> TrainingRun:
    bindings = bindings_by_host(outcome)
    alike: dict[int, Host] = {}  # such hosts mostly share one tuple of bindings
    hosts = []
    for name, used in bindings.items():
        if id(used) not in alike:
            alike[id(used)] = describe_host(name, used, launch, alone=len(bindings) == 1)
        hosts.append(Host(check_host_name(name), alike[id(used)].gpus, alike[id(used)].env))
    return TrainingRun(
        layout=placement_of(outcome).layout.label,
        program=program,
        hosts=tuple(hosts),
        outcome=outcome,
        files=files,
    )
