"""A model's shape as Megatron-LM's arguments."""

from collections.abc import Iterator

from rankplan.launch.flags import flag
from rankplan.launch.program import Flag
from rankplan.spec.model import Experts, Latent, Shape


def model_flags(shape: Shape, cp: int) -> Iterator[Flag]:
    yield from _sizes(shape)
    yield from _window(shape, cp)
    yield from _architecture(shape)
    yield from _biases_and_norms(shape)
    if shape.latent:
        yield from _latent(shape, shape.latent)
    if shape.experts:
        yield from _experts(shape, shape.experts)


def _sizes(shape: Shape) -> Iterator[Flag]:
    yield flag("--num-layers", shape.layers)
    yield flag("--hidden-size", shape.hidden_size)
    yield flag("--ffn-hidden-size", shape.ffn_size)
    yield flag("--num-attention-heads", shape.heads)
    yield flag("--kv-channels", shape.output_size // shape.heads)
    if shape.kv_heads != shape.heads and not shape.latent:
        yield flag("--group-query-attention")
        yield flag("--num-query-groups", shape.kv_heads)
    yield flag("--vocab-size", shape.vocab_size)
    if not shape.tied_embeddings:
        yield flag("--untie-embeddings-and-output-weights")


def _window(shape: Shape, cp: int) -> Iterator[Flag]:
    if shape.sliding_window and shape.sliding_layers == shape.layers:
        yield flag("--window-size", f"{shape.sliding_window - 1},0")  # tokens before, and after
        if cp > 1:  # Transformer Engine's ring has no window
            yield flag("--cp-comm-type", "all_gather")


def _architecture(shape: Shape) -> Iterator[Flag]:
    """Megatron's defaults are GPT-2's. A shape's small parameters tell where a model differs."""
    if shape.gated_mlp:
        yield flag("--swiglu", rivals=("--quick-geglu", "--squared-relu"))
        yield flag("--normalization", "RMSNorm")
        yield flag("--attention-dropout", 0)
        yield flag("--hidden-dropout", 0)
    # Beyond a final norm or two, only a table of learned positions is this large.
    if shape.outer_parameters < 128 * shape.hidden_size:
        yield flag("--position-embedding-type", "rope")


def _biases_and_norms(shape: Shape) -> Iterator[Flag]:
    beyond_norms = shape.layer_vector_parameters - 2 * shape.hidden_size
    qkv_bias, qk_norms = shape.query_size + 2 * shape.kv_size, 2 * shape.head_size
    if shape.experts and shape.experts.vector_parameters:
        yield flag("--no-bias-dropout-fusion")  # grouped experts with biases refuse it
    elif shape.experts or beyond_norms < qkv_bias + shape.ffn_size:
        yield flag("--disable-bias-linear")
    shared_gate = bool(shape.experts) and beyond_norms == qkv_bias + shape.hidden_size  # Qwen2's
    if shared_gate:
        yield flag("--moe-shared-expert-gate")
    if shared_gate or beyond_norms in (qkv_bias, qkv_bias + qk_norms):
        yield flag("--add-qkv-bias")
    if shape.latent or beyond_norms in (qk_norms, qkv_bias + qk_norms):
        yield flag("--qk-layernorm")


def _latent(shape: Shape, latent: Latent) -> Iterator[Flag]:
    yield flag("--multi-latent-attention")
    if latent.query_rank:
        yield flag("--q-lora-rank", latent.query_rank)
    yield flag("--kv-lora-rank", latent.kv_rank)
    yield flag("--qk-head-dim", shape.head_size - latent.rope_size)
    yield flag("--qk-pos-emb-head-dim", latent.rope_size)
    yield flag("--v-head-dim", latent.value_size)


def _experts(shape: Shape, experts: Experts) -> Iterator[Flag]:
    yield flag("--num-experts", experts.count)
    yield flag("--moe-router-topk", experts.per_token)
    if experts.per_token == 1:  # a softmax over one expert would have no gradient
        yield flag("--moe-router-pre-softmax", rivals=("--moe-router-score-function",))
    yield flag("--moe-ffn-hidden-size", experts.ffn_size)
    if experts.shared_ffn_size:
        yield flag("--moe-shared-expert-intermediate-size", experts.shared_ffn_size)
    if experts.dense_layers:
        yield flag("--moe-layer-freq", f"([0]*{experts.dense_layers}+[1]*{shape.expert_layers})")
