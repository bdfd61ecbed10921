"""Why an engine would refuse a layout. docs/frameworks.md names the source of each rule."""

from collections.abc import Iterator

from rankplan.cost.serving.engines import activation_bytes
from rankplan.cost.serving.weights import (
    engine_padded_vocab,
    kv_heads_per_rank,
    mlp_ranks,
    query_ranks,
    stored_as,
)
from rankplan.search.serving.grids import ENGINE_NAMES, grid_faults
from rankplan.spec.hardware import Gpu
from rankplan.spec.job import EngineName, Serving
from rankplan.spec.layout import Layout
from rankplan.spec.model import Model, Shape
from rankplan.spec.precision import BYTES_PER_VALUE, Precision

_CACHES: dict[EngineName, tuple[Precision, ...]] = {
    "vllm": ("bf16", "fp16", "fp8", "int8", "int4"),
    "sglang": ("bf16", "fp8", "mxfp4"),
    "trtllm": ("fp8", "int8", "mxfp4"),
}
# vLLM and SGLang run 8-bit and 4-bit floats on Ampere, by widening the weights in the kernel.
_NO_KERNELS: dict[tuple[str | None, EngineName], tuple[Precision, ...]] = {
    **{("volta", engine): ("bf16", "fp8", "mxfp4") for engine in ENGINE_NAMES},
    ("ampere", "trtllm"): ("fp8", "mxfp4"),
    ("ada", "trtllm"): ("mxfp4",),
}


def _head_faults(model: Model, tp: int) -> Iterator[str]:
    if (size := model.heads or model.hidden_size) and size % tp:
        what = f"the {size} heads" if model.heads else f"the hidden size, {size}"
        yield f"TP {tp} does not divide {what}."
    elif model.shape and model.shape.kv_heads % tp and tp % model.shape.kv_heads:
        yield f"TP {tp} and the {model.shape.kv_heads} KV heads do not divide each other."


def _context_faults(
    model: Model, serving: Serving, layout: Layout, gpu: Gpu | None
) -> Iterator[str]:
    if serving.engine == "sglang":
        if gpu and gpu.generation == "cdna3" and layout.ep is None:
            yield "SGLang has no CP for dense models on AMD GPUs."
        return
    ranks = layout.tp * layout.cp
    if model.heads and model.heads % ranks:
        yield f"TP × CP, {ranks}, does not divide the {model.heads} heads."
    shape = model.shape
    if serving.engine == "vllm" and shape and not shape.latent and layout.tp < shape.kv_heads:
        yield (
            f"vLLM's CP splits only a cache that TP would copy, so it needs a TP of at least the "
            f"{shape.kv_heads} KV heads."
        )


def _plain_widths(shape: Shape) -> dict[str, int]:
    """Those of the MLPs that every token passes."""
    experts = shape.experts
    widths = {
        "intermediate size": shape.ffn_size if not experts or experts.dense_layers else 0,
        "shared experts' size": experts.shared_ffn_size if experts else 0,
    }
    return {name: width for name, width in widths.items() if width}


def _width_faults(shape: Shape, serving: Serving, layout: Layout) -> Iterator[str]:
    ranks = mlp_ranks(serving, layout)
    split = f"TP {ranks}" if ranks == layout.tp else f"TP × CP, {ranks},"
    for name, width in _plain_widths(shape).items():
        if width % ranks:
            yield f"{split} does not divide the {name}, {width}."
    if shape.experts and (width := shape.experts.ffn_size) % layout.degree("expert_tp"):
        yield f"Expert TP {layout.expert_tp} does not divide an expert's size, {width}."
    vocab = engine_padded_vocab(shape, serving.engine, ranks)
    if vocab % ranks:
        yield f"{split} does not divide the padded vocabulary, {vocab}."


def _scale_faults(model: Model, shape: Shape, serving: Serving, layout: Layout) -> Iterator[str]:
    """The weights that share a scale must be on one rank. Only a checkpoint fixes how many."""
    stored = stored_as(model, serving.precision)
    size = stored.block_size or stored.group_size
    if not size or stored is not model.quantization or stored.method == "bitsandbytes":
        return
    slices = {}
    if not stored.experts_only:
        ranks = mlp_ranks(serving, layout)
        slices = {name: (width, ranks) for name, width in _plain_widths(shape).items()}
        slices["attention width"] = (shape.output_size, query_ranks(serving, layout))
        if stored.block_size and not shape.latent:  # a block also spans outputs
            kv_ranks = shape.kv_heads // kv_heads_per_rank(shape, layout.tp)
            slices["KV width"] = (shape.kv_size, kv_ranks)
    if shape.experts and stored.precision != "mxfp4":  # whose slices are padded
        slices["experts' size"] = (shape.experts.ffn_size, layout.degree("expert_tp"))
    for name, (width, ranks) in slices.items():
        if ranks > 1 and width % ranks == 0 and width // ranks % size:
            unit = "block" if stored.block_size else "group"
            yield (
                f"Each rank's part of the {name}, {width // ranks}, is not a multiple of the "
                f"checkpoint's quantisation {unit}, {size}."
            )


def _precision_faults(serving: Serving, gpu: Gpu | None) -> Iterator[str]:
    engine, cache = ENGINE_NAMES[serving.engine], serving.kv_precision
    if BYTES_PER_VALUE[cache] != activation_bytes(serving) and cache not in _CACHES[serving.engine]:
        yield f"{engine} keeps no {cache} cache beside {serving.precision} weights."
    if gpu is None:
        return
    if serving.precision in _NO_KERNELS.get((gpu.generation, serving.engine), ()):
        yield f"{engine} has no {serving.precision} kernels for {gpu.name}."
    if serving.engine == "trtllm" and gpu.generation == "cdna3":
        yield f"{engine} runs only on NVIDIA GPUs."


def start_faults(
    model: Model, serving: Serving, layout: Layout, nodes_per_replica: int, gpu: Gpu | None = None
) -> list[str]:
    """A sentence for each rule that is broken. A rule about something unknown is passed."""
    faults = list(_head_faults(model, layout.tp))
    if model.experts:
        faults += grid_faults(model.experts, serving.engine, layout)
    if layout.cp > 1 and not faults:
        faults += _context_faults(model, serving, layout, gpu)
    if model.shape and not faults:
        faults += _width_faults(model.shape, serving, layout)
        faults += _scale_faults(model, model.shape, serving, layout)
    if model.layers and layout.pp > model.layers:
        faults.append(f"PP {layout.pp} is more stages than the model's {model.layers} layers.")
    nodes = max(nodes_per_replica, 1)
    if serving.engine != "trtllm" and layout.replica_gpus % nodes:
        faults.append(f"{nodes} nodes cannot hold equal parts of {layout.replica_gpus} ranks.")
    elif serving.engine == "sglang" and layout.pp % nodes and nodes % layout.pp:
        faults.append(f"SGLang cannot spread PP {layout.pp} over {nodes} nodes.")
    return [*faults, *_precision_faults(serving, gpu)]
