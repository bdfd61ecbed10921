"""Training frameworks and serving engines as data: a rank order, and what each will start."""

from rankplan.spec.job import EngineName, FrameworkName, Serving, Training
from rankplan.spec.layout import RankOrder

PP_OUTERMOST: RankOrder = ("tp", "cp", "dp", "pp")
DP_OUTERMOST: RankOrder = ("tp", "cp", "pp", "dp")

RANK_ORDERS: dict[FrameworkName | EngineName, RankOrder] = {
    "megatron": PP_OUTERMOST,
    "torchtitan": PP_OUTERMOST,
    "deepspeed": PP_OUTERMOST,
    "fsdp": PP_OUTERMOST,
    "nanotron": PP_OUTERMOST,
    "vllm": DP_OUTERMOST,
    "sglang": DP_OUTERMOST,
    "trtllm": DP_OUTERMOST,
}


def rank_order(workload: Serving | Training) -> RankOrder:
    return RANK_ORDERS[workload.engine if isinstance(workload, Serving) else workload.framework]
