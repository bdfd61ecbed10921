"""What the serving engines share: a server for each replica and node, its ports and its model."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

from msgspec.structs import replace

from rankplan.cost.serving.engines import activation_bytes, memory_share
from rankplan.errors import InputError
from rankplan.launch.flags import flag, flag_name
from rankplan.launch.hosts import bindings_by_host, describe_host, placement_of
from rankplan.launch.program import LEADER, NODE_RANK, Flag, Program, Replica, Server, Variable
from rankplan.spec.job import Launch, Serving
from rankplan.spec.model import Model
from rankplan.spec.placement import Binding
from rankplan.spec.plan import Outcome
from rankplan.spec.precision import BYTES_PER_VALUE, Precision
from rankplan.spec.value import Value

DTYPES: dict[Precision, str] = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

_FIRST_RENDEZVOUS_PORT = 29501


class Seat(Value, frozen=True, kw_only=True):
    """Where one server sits in its replica."""

    nodes: int
    port: int
    rendezvous_port: int
    leads: bool = True
    node_rank: str | Variable = NODE_RANK
    leader: str | Variable = LEADER
    bindings: tuple[Binding, ...] = ()  # empty where a scheduler will choose the GPUs


def replicas(
    outcome: Outcome,
    launch: Launch,
    first_port: int,
    program: Callable[[Seat], Program],
    ports_each: int,
) -> tuple[Replica, ...]:
    """A replica takes `ports_each` consecutive ports for its rendezvous."""
    bindings, domains = bindings_by_host(outcome), outcome.record.placement.failure_domains
    slots = _slots([list(domain.gpus) for domain in domains])
    first_rendezvous = _first_rendezvous_port(first_port, max(slots) + 1, ports_each)
    described = []
    for domain, slot in zip(domains, slots, strict=True):
        names = list(domain.gpus)
        head = Seat(
            nodes=len(names),
            port=first_port + slot,
            rendezvous_port=first_rendezvous + slot * ports_each,
        )
        servers = []
        for rank, name in enumerate(names):
            used = tuple(each for each in bindings[name] if each.gpu in domain.gpus[name])
            seat = replace(
                head, leads=rank == 0, node_rank=str(rank), leader=names[0], bindings=used
            )
            host = describe_host(name, used, launch, alone=len(names) == 1)
            servers.append(Server(host, program(seat)))
        replica = Replica(
            index=domain.replica,
            layout=placement_of(outcome).layout.label,
            port=head.port,
            rendezvous_port=head.rendezvous_port,
            servers=tuple(servers),
            head=program(head),
            follower=program(replace(head, leads=False)) if len(names) > 1 else None,
            outcome=outcome,
        )
        described.append(replica)
    return tuple(described)


def _first_rendezvous_port(first_port: int, slots: int, ports_each: int) -> int:
    """The usual one, unless the servers' own ports are in the way."""
    clash = -slots < first_port - _FIRST_RENDEZVOUS_PORT < slots * ports_each
    return first_port + slots if clash else _FIRST_RENDEZVOUS_PORT


def _slots(hosts_by_replica: Sequence[Sequence[str]]) -> list[int]:
    """A small number for each replica, which no other on any of its hosts has."""
    first_free: Counter[str] = Counter()
    slots = []
    for names in hosts_by_replica:
        slots.append(max(first_free[name] for name in names))
        for name in names:
            first_free[name] = slots[-1] + 1
    return slots


def split_port(command: Sequence[str], default: int) -> tuple[tuple[str, ...], int]:
    """The command without its --port, which becomes the first of each node's ports."""
    rest, port, words = [], str(default), iter(command)
    for word in words:
        if flag_name(word) == "--port":
            port = word.partition("=")[2] or next(words, "")
        else:
            rest.append(word)
    if not (port.isdecimal() and len(port) <= 5 and 0 < int(port) <= 65000):
        raise InputError(
            f"--port is {port!r}", place="launch.command", remedy="Give a number from 1 to 65000."
        )
    return tuple(rest), int(port)


def model_source(
    model: Model, serving: Serving, launch: Launch, on_load: Collection[Precision]
) -> tuple[str | Variable, tuple[Flag, ...]]:
    """What to load, and its revision. The engine can turn plain weights into any of `on_load`."""
    stored = model.quantization
    loads = stored.precision == serving.precision if stored else serving.precision in on_load
    stock = stored and launch.model_path == model.hub_id  # it would load in its own precision
    if launch.model_path and (loads or not stock):
        return launch.model_path, ()
    if model.hub_id and loads:
        return model.hub_id, (flag("--revision", model.revision),) if model.revision else ()
    what = "the model" if loads else f"a checkpoint of the model in {serving.precision}"
    return Variable("MODEL_PATH", f"the folder or hub id of {what}"), ()


def kv_dtype(serving: Serving, known: Mapping[Precision, str], engine: str) -> str:
    if BYTES_PER_VALUE[serving.kv_precision] == activation_bytes(serving):
        return "auto"
    if serving.kv_precision not in known:
        raise InputError(
            f"{engine} keeps no {serving.kv_precision} cache beside {serving.precision} weights",
            place="serve.kv_precision",
            remedy=f"Use one of {', '.join(known)}, or remove the launch section.",
        )
    return known[serving.kv_precision]


def assumed_share(outcome: Outcome, serving: Serving) -> float | None:
    """The engine's memory setting, if the plan rests on one. Defaults change between releases."""
    if outcome.job.model.shape is None and serving.memory_utilization is None:
        return None
    return memory_share(serving, placement_of(outcome).layout, outcome.job.hardware.gpu)
