"""The share of a quantised checkpoint's matrices that its config leaves at 16 bits."""

import fnmatch
import re
from collections.abc import Callable

from msgspec.structs import replace

from rankplan.readers.models.fields import Fields
from rankplan.spec.model import Quantization, Shape

_LIST_KEYS = (
    "modules_to_not_convert",
    "ignore",
    "ignored_layers",
    "exclude_modules",
    "llm_int8_skip_modules",
)
_STACKS = ("model.layers", "model.language_model.layers", "language_model.model.layers")
_ROUTED = ("mlp.experts", "mlp.experts.0", "block_sparse_moe.experts.0")
_SHARED = ("mlp.shared_experts", "mlp.shared_expert")
_MAX_PATTERNS = 2000
_MAX_REPEATS = 4

_Matrices = list[tuple[tuple[str, ...], int]]  # the names that each goes by, and its parameters


def with_unconverted(quantization: Quantization, fields: Fields, shape: Shape) -> Quantization:
    tests = [_matcher(fields, key, names) for key in _LIST_KEYS if (names := fields.names(key))]
    if dynamic := fields.child("dynamic"):  # GPTQModel marks exclusions with "-:"
        skipped = [f"re:{rule[2:]}" for rule in dynamic.values if rule.startswith("-:")]
        tests.append(_matcher(fields, "dynamic", skipped))

    def is_kept(layer: int, names: tuple[str, ...]) -> bool:
        return any(test(f"{s}.{layer}.{name}") for test in tests for s in _STACKS for name in names)

    plain = routed = plain_kept = routed_kept = 0
    for layer in range(shape.layers):
        others, experts = _matrices(shape, layer)
        plain += sum(size for _, size in others)
        routed += sum(size for _, size in experts)
        plain_kept += sum(size for names, size in others if is_kept(layer, names))
        routed_kept += sum(size for names, size in experts if is_kept(layer, names))
    if routed and quantization.method == "mxfp4":  # it converts experts alone, whatever is listed
        plain_kept = plain
    if routed and plain_kept == plain and not routed_kept:
        return replace(quantization, experts_only=True)
    return replace(quantization, unquantized_share=(plain_kept + routed_kept) / (plain + routed))


def _matrices(shape: Shape, layer: int) -> tuple[_Matrices, _Matrices]:
    """What every token passes, and the routed experts, of which the first stands for all."""
    experts = shape.experts
    if not experts or layer < experts.dense_layers:
        return _attention(shape) + _mlp(shape, ("mlp",), shape.ffn_size), []
    shared = _mlp(shape, _SHARED, experts.shared_ffn_size)
    return _attention(shape) + shared, _mlp(shape, _ROUTED, experts.count * experts.ffn_size)


def _attention(shape: Shape) -> _Matrices:
    """Each under its own name and those of fused or older layouts."""
    hidden = shape.hidden_size
    matrices: _Matrices = [(("o_proj",), hidden * shape.output_size)]
    if latent := shape.latent:
        up = shape.query_size - shape.heads * latent.rope_size + shape.output_size
        matrices += [
            (("q_a_proj",), hidden * latent.query_rank),
            (("q_b_proj", "q_proj"), (latent.query_rank or hidden) * shape.query_size),
            (("kv_a_proj_with_mqa",), hidden * latent.cached_size),
            (("kv_b_proj",), latent.kv_rank * up),
        ]
    else:
        widths = {"q_proj": shape.query_size, "k_proj": shape.kv_size, "v_proj": shape.kv_size}
        matrices += [((name, "qkv_proj"), hidden * width) for name, width in widths.items()]
    return _inside(("self_attn",), matrices)


def _mlp(shape: Shape, modules: tuple[str, ...], width: int) -> _Matrices:
    size = shape.hidden_size * width
    matrices: _Matrices = [
        (("gate_proj", "gate_up_proj", "w1"), size if shape.gated_mlp else 0),
        (("up_proj", "gate_up_proj", "fc1", "w3"), size),
        (("down_proj", "fc2", "w2"), size),
    ]
    return _inside(modules, matrices)


def _inside(modules: tuple[str, ...], matrices: _Matrices) -> _Matrices:
    return [
        (tuple(f"{module}.{name}" for module in modules for name in names), size)
        for names, size in matrices
        if size
    ]


def _matcher(fields: Fields, key: str, entries: list[str]) -> Callable[[str], bool]:
    """Entries are parts of a module's path, globs, or regular expressions after "re:"."""
    patterns = [entry for entry in entries if entry.startswith("re:") or "*" in entry]
    plain = {entry.strip(".") for entry in set(entries).difference(patterns)}
    if len(patterns) > _MAX_PATTERNS or not all(map(_is_quick, patterns)):
        raise fields.wrong(key, f"up to {_MAX_PATTERNS} patterns without nested repeats")
    sources = [p[3:] if p.startswith("re:") else fnmatch.translate(p) for p in patterns]
    try:
        regex = re.compile("|".join(f"(?:{source})" for source in sources) or "(?!)")
    except (re.error, OverflowError):
        raise fields.wrong(key, "valid regular expressions") from None

    def matches(path: str) -> bool:
        parts = path.split(".")
        runs = (".".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j))
        return bool(regex.match(path)) or not plain.isdisjoint(runs)

    return matches


def _is_quick(pattern: str) -> bool:
    """A repeated group, or many repeats in a row, can backtrack for hours."""
    repeats = len(re.findall(r"[*+{]", pattern))
    return len(pattern) < 1000 and repeats <= _MAX_REPEATS and not re.search(r"\)[*+{]", pattern)
