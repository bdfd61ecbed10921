"""Training frameworks and serving engines as data: a rank order, and what each will start."""

from typing import Literal, TypeVar

from rankplan.spec.job import EngineName, FrameworkName, Serving, Training
from rankplan.spec.layout import AXES, RECOMPUTES, Axis, RankOrder, Recompute
from rankplan.spec.placement import Ints
from rankplan.spec.precision import Precision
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
    hybrid_sharding: bool = False
    shards_span_cp: bool = False  # a shard group is made of whole CP groups
    recomputes: tuple[Recompute, ...] = RECOMPUTES
    precisions: tuple[Precision, ...] = ("bf16", "fp16", "fp32", "fp8")
    fp8_generation: str | None = None  # the only GPUs that its fp8 runs on
    interleaves: bool = False
    uneven_rounds: bool = False  # an interleaved round may have more than PP micro-batches
    needs_full_warmup: bool = False  # 1F1B refuses fewer than PP - 1 micro-batches
    pipelines_tied_embeddings: bool = True
    tp_beyond_kv_heads: bool = False  # several TP ranks may share a KV head
    cp_splits_kv_heads: bool = False
    cp_stands_alone: bool = False  # without TP or PP
    sequence_parallel: bool = True  # whether it has it
    sequence_parallel_by_default: bool = False  # and only the user can turn it off
    context_exchange: Literal["ring", "all_to_all"] = "ring"
    has_ep: bool = False
    # With has_ep, whether experts may be sliced too. Where not, EP must be at least TP.
    free_expert_tp: bool = False
    vocab_multiple: int = 1  # each TP rank's share of the vocabulary is padded to this
    families: tuple[str, ...] = ()  # of the models that it ships, if it builds none from sizes

    def usual_expert_tp(self, tp: int) -> int:
        """What it does when it is not told."""
        return 1 if self.has_ep and not self.free_expert_tp else tp


# docs/frameworks.md names the source of each limit.
FRAMEWORKS: dict[FrameworkName, Framework] = {
    "megatron": Framework(
        other_orders=(DP_OUTERMOST,),
        hybrid_sharding=True,
        interleaves=True,
        tp_beyond_kv_heads=True,
        has_ep=True,
        free_expert_tp=True,
        vocab_multiple=128,
    ),
    "torchtitan": Framework(
        zero_stages=(2, 3),
        zero_stages_with_pp=(2,),
        hybrid_sharding=True,
        shards_span_cp=True,
        precisions=("bf16", "fp32", "fp8"),
        fp8_generation="blackwell",
        interleaves=True,
        uneven_rounds=True,
        pipelines_tied_embeddings=False,
        cp_splits_kv_heads=True,
        sequence_parallel_by_default=True,
        has_ep=True,
        families=("llama", "qwen3", "qwen3_moe", "deepseek_v2", "deepseek_v3", "gpt_oss"),
    ),
    "deepspeed": Framework(
        precisions=("bf16", "fp16", "fp32"),
        cp_splits_kv_heads=True,
        cp_stands_alone=True,
        sequence_parallel=False,
        context_exchange="all_to_all",
        vocab_multiple=128,
    ),
    "fsdp": Framework(
        axes=("dp",), zero_stages=(0, 2, 3), hybrid_sharding=True, sequence_parallel=False
    ),
    "nanotron": Framework(
        axes=("tp", "pp", "dp"),
        zero_stages=(0, 1),
        recomputes=("none", "full"),
        precisions=("bf16", "fp16", "fp32"),
        needs_full_warmup=True,
    ),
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
