"""Choose a training job's nodes and their order."""

from collections.abc import Iterable

from rankplan.cost.collectives import Rates, Route
from rankplan.cost.fabric import Fabric
from rankplan.place.orders import host_orders
from rankplan.place.pool import Pool
from rankplan.place.scores import Price, best, rates_of, score, traffic_of
from rankplan.place.seating import consecutive, ranks_per_host
from rankplan.spec.job import Policy
from rankplan.spec.layout import Layout, RankOrder
from rankplan.spec.placement import Placement
from rankplan.spec.value import Value


class Request(Value, frozen=True, kw_only=True, eq=False):
    layout: Layout
    order: RankOrder
    policy: Policy
    routes: Iterable[Route]
    price: Price


class Placed(Value, frozen=True, eq=False):
    placement: Placement
    rates: Rates


def place_training(request: Request, pool: Pool, fabric: Fabric) -> Placed:
    width = ranks_per_host(fabric.hardware, pool, request.layout)
    seating = consecutive(request.layout, request.order, width)
    traffic = traffic_of(seating, request.routes, fabric)
    orders = host_orders(seating, width, pool, fabric)
    hosts = orders[best(score(traffic, fabric, orders, request.price), request.policy)]
    placement = Placement(
        layout=request.layout,
        order=request.order,
        hosts=hosts,
        host_of_rank=seating.host_of_rank,
        gpu_of_rank=seating.gpu_of_rank,
    )
    return Placed(placement, rates_of(traffic, fabric, hosts[None]))
