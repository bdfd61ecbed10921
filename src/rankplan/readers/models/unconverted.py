"""The share of a quantised checkpoint's matrices that its config leaves at 16 bits."""

import fnmatch
import re
from collections.abc import Callable

from rankplan.readers.models.fields import Fields
from rankplan.spec.model import Shape

_LIST_KEYS = (
    "modules_to_not_convert",
    "ignore",
    "ignored_layers",
    "exclude_modules",
    "llm_int8_skip_modules",
)
_STACKS = ("model.layers", "model.language_model.layers", "language_model.model.layers")
_MAX_PATTERNS = 2000
_MAX_REPEATS = 4


def unconverted_share(fields: Fields, shape: Shape) -> float:
    tests = [_matcher(fields, key, names) for key in _LIST_KEYS if (names := fields.names(key))]
    if dynamic := fields.child("dynamic"):  # GPTQModel marks exclusions with "-:"
        skipped = [f"re:{rule[2:]}" for rule in dynamic.values if rule.startswith("-:")]
        tests.append(_matcher(fields, "dynamic", skipped))
    kept = sum(
        size
        for layer in range(shape.layers if tests else 0)
        for names, size in _matrices(shape)
        if any(test(f"{s}.{layer}.{name}") for test in tests for s in _STACKS for name in names)
    )
    return kept / (shape.layers * shape.layer_matrix_parameters)


def _matrices(shape: Shape) -> list[tuple[tuple[str, ...], int]]:
    """A layer's matrices, each under its own name and those of fused or older layouts."""
    query, kv, ffn = (
        shape.hidden_size * width for width in (shape.query_size, shape.kv_size, shape.ffn_size)
    )
    return [
        (("self_attn.q_proj", "self_attn.qkv_proj"), query),
        (("self_attn.k_proj", "self_attn.qkv_proj"), kv),
        (("self_attn.v_proj", "self_attn.qkv_proj"), kv),
        (("self_attn.o_proj",), query),
        (("mlp.gate_proj", "mlp.gate_up_proj"), ffn if shape.gated_mlp else 0),
        (("mlp.up_proj", "mlp.gate_up_proj", "mlp.fc1"), ffn),
        (("mlp.down_proj", "mlp.fc2"), ffn),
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
