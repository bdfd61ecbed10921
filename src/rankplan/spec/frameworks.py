"""Training frameworks and serving engines as data: a rank order, and what each will start."""

from typing import Literal, TypeVar

from rankplan.spec.job import EngineName, FrameworkName, Serving, Training
from rankplan.spec.layout import AXES, Axis, RankOrder
from rankplan.spec.placement import Ints
from rankplan.spec.value import Value

PP_OUTERMOST: RankOrder = ("tp", "cp", "dp", "pp")
DP_OUTERMOST: RankOrder = ("tp", "cp", "pp", "dp")

Count = TypeVar("Count", int, Ints)


class Framework(Value, frozen=True, kw_only=True):
    order: RankOrder = PP_OUTERMOST
    other_orders: tuple[RankOrder, ...] = ()  # that a flag selects
    axes: tuple[Axis, ...] = AXES
    zero_stages: tuple[int, ...] = (0, 1, 2, 3)
    zero_stages_with_pp: tuple[int, ...] = (0, 1)
    interleaves: bool = False
    sequence_parallel: bool = True  # whether it has it
    context_exchange: Literal["ring", "all_to_all"] = "ring"
    gradient_bytes: int = 4
    vocab_multiple: int = 1  # each TP rank's share of the vocabulary is padded to this


FRAMEWORKS: dict[FrameworkName, Framework] = {
    "megatron": Framework(other_orders=(DP_OUTERMOST,), interleaves=True, vocab_multiple=128),
    "torchtitan": Framework(zero_stages=(2, 3), zero_stages_with_pp=(2,), interleaves=True),
    "deepspeed": Framework(
        sequence_parallel=False, context_exchange="all_to_all", gradient_bytes=2
    ),
    "fsdp": Framework(axes=("dp",), zero_stages=(0, 2, 3), sequence_parallel=False),
    "nanotron": Framework(axes=("tp", "pp", "dp"), zero_stages=(0, 1)),
}

ENGINE_ORDERS: dict[EngineName, RankOrder] = {
    "vllm": DP_OUTERMOST,
    "sglang": DP_OUTERMOST,
    "trtllm": DP_OUTERMOST,
}


def rank_order(workload: Serving | Training) -> RankOrder:
    if isinstance(workload, Serving):
        return ENGINE_ORDERS[workload.engine]
    return workload.rank_order or FRAMEWORKS[workload.framework].order


def padded_vocab(framework: Framework, vocab_size: int, tp: Count) -> Count:
    """The rows of the embedding, over all of its TP ranks."""
    multiple = tp * framework.vocab_multiple
    return (vocab_size + multiple - 1) // multiple * multiple
