"""The inputs of the serving latency model."""

from rankplan.cost import constants
from rankplan.cost.collectives import Num
from rankplan.cost.serving.experts import Leg
from rankplan.spec.hardware import Gpu, Link
from rankplan.spec.job import Serving
from rankplan.spec.layout import Layout
from rankplan.spec.model import Shape
from rankplan.spec.value import Value


class Links(Value, frozen=True, kw_only=True):
    """The slowest link that each kind of a replica's groups spans."""

    tp: Link
    tp_on_nvlink: bool  # on one island of a node, where the engine's own all-reduce runs
    cp: Link
    pp: Link
    experts: tuple[Leg, ...] = ()  # none without attention DP, as every rank has every token


class Replica(Value, frozen=True, kw_only=True):
    """One replica. The GPU's rates are known."""

    shape: Shape
    serving: Serving
    layout: Layout
    gpu: Gpu
    links: Links
    cache_tokens: Num
    constants: dict[str, Num]  # see data/serving.toml and data/serving_experts.toml
    experts_only: bool = False  # all but the routed experts is left at 16 bits

    @property
    def attention_dp(self) -> int:
        """A fit stacks the degrees of dense layouts into arrays, which `Layout` cannot divide."""
        return self.layout.attention_dp if self.shape.experts else 1


def kinds_of(gpu: Gpu, serving: Serving) -> dict[str, str | None]:
    """What the constants may differ by."""
    return {"generation": gpu.generation, "engine": serving.engine}


def constants_of(gpu: Gpu, serving: Serving) -> dict[str, Num]:
    kinds = kinds_of(gpu, serving)
    return constants.values("serving", kinds) | constants.values("serving_experts", kinds)
