"""How many ranks an engine's command starts, and where."""

from contextlib import suppress

from rankplan.errors import InputError
from rankplan.spec.value import Value
from rankplan.verify.layouts import experts
from rankplan.verify.layouts.commands import stated_in_command
from rankplan.verify.layouts.request import serves
from rankplan.verify.layouts.settings import DEGREES, Stated
from rankplan.verify.shell import Command


class Server(Value, frozen=True, kw_only=True):
    ranks: int
    least_local_ranks: int  # those of one DP rank
    local_ranks: int | None  # on the command's own node, where it says how they are spread
    nodes: int | None
    own_balancer: bool  # each DP rank is started by a command of its own
    joins_others: bool


def server_of(command: Command) -> Server | None:
    """None where it starts no engine, or does not show its degrees."""
    with suppress(InputError):  # the layout's audit reports it
        stated = stated_in_command(command)
        if stated and serves(stated) and not (stated.hidden or stated.unresolved(*DEGREES)):
            return _server(stated)
    return None


def _server(stated: Stated) -> Server:
    one = (stated.count("tp") or 1) * (stated.count("pp") or 1)
    one *= (stated.count("cp") or 1) if stated.program == "vllm" else 1
    ranks, nodes = one * (experts.servers(stated) or 1), stated.count("nodes")
    local = ranks // nodes if nodes else None
    if local_dp := stated.count("local_dp", least=0):
        local = local or one * local_dp
    apart = not {"nodes", "local_dp", "dp_rank"}.isdisjoint(stated.settings)
    by_ray = "ray" in (stated.value("executor"), stated.value("dp_backend"))
    return Server(
        ranks=ranks,
        least_local_ranks=0 if stated.unresolved("nodes") else one // (nodes or 1),
        local_ranks=None if "dp_rank" in stated.settings else local,
        nodes=nodes,
        own_balancer="dp_rank" in stated.settings,
        joins_others=apart or by_ray,
    )
