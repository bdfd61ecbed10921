"""A decoder's Shape from its config, its family's class defaults and the job's own sizes."""

from collections.abc import Mapping

from msgspec.structs import replace

from rankplan.errors import InputError
from rankplan.readers.models.architecture import Decoder, UncountableError
from rankplan.readers.models.families import family_table
from rankplan.readers.models.fields import Fields
from rankplan.readers.models.section import (
    MAX_LAYERS,
    REQUIRED_SIZES,
    SIZE_LIMITS,
    ModelSection,
    given_sizes,
)
from rankplan.spec.model import Shape
from rankplan.spec.value import Default

_MAX_TOKENS = 2**40


def read_shape(
    decoder: Decoder, section: ModelSection, tied: bool | None
) -> tuple[Shape, tuple[Default, ...]]:
    """`tied` is what the config says, if anything."""
    sizes, defaulted = _sizes(decoder, section)
    if tied is None and section.tied_embeddings is None:
        tied = defaulted["tied_embeddings"] = decoder.family.flags.get("tied", False)
    shape = Shape(
        **sizes,
        gated_mlp=decoder.family.gated_mlp if section.gated_mlp is None else section.gated_mlp,
        tied_embeddings=bool(tied if section.tied_embeddings is None else section.tied_embeddings),
        layer_vector_parameters=0,
        outer_parameters=0,
    )
    family = decoder.family
    window, sliding_layers = _sliding(decoder, shape.layers)
    shape = replace(
        shape,
        layer_vector_parameters=_count(decoder, shape, family.layer, family.layer_if),
        outer_parameters=_count(decoder, shape, family.outer, family.outer_if),
        sliding_window=window if sliding_layers else None,
        sliding_layers=sliding_layers,
    )
    why = f"not in the config; the default of the {decoder.model_type} class"
    return shape, tuple(Default(f"model.{k}", str(v).lower(), why) for k, v in defaulted.items())


def read_size(decoder: Decoder, size: str) -> int | None:
    """A size that the config spells out, else its class's default. Null asks for neither."""
    key = _spelling(decoder.fields, size)
    if key is None:
        return decoder.family.defaults.get(size)
    return decoder.fields.size(key, SIZE_LIMITS.get(size, _MAX_TOKENS))


def check_kv_heads(heads: int, kv_heads: int, place: str) -> None:
    if heads % kv_heads:
        divisors = [str(count) for count in range(1, heads + 1) if heads % count == 0]
        raise InputError(
            f"{kv_heads} KV heads do not divide {heads} heads",
            place=place,
            remedy=f"Correct one of them: kv_heads may be {', '.join(divisors[:16])}.",
        )


def derive_head_size(hidden_size: int, heads: int, place: str) -> int:
    if hidden_size % heads:
        raise InputError(
            f"{heads} heads do not divide a hidden size of {hidden_size}",
            place=place,
            remedy="Correct one of them, or give `head_size` in the job's model section.",
        )
    return hidden_size // heads


def _spelling(fields: Fields, size: str) -> str | None:
    present = [key for key in family_table().spellings[size] if key in fields.values]
    return min(present, key=lambda key: fields.values[key] is None, default=None)


def _sizes(decoder: Decoder, section: ModelSection) -> tuple[dict[str, int], dict[str, int]]:
    """All seven sizes, and those of them that are class defaults."""
    fields, family, given = decoder.fields, decoder.family, given_sizes(section)
    missing = [key for key in SIZE_LIMITS if key not in given]
    sizes = {key: size for key in missing if (size := read_size(decoder, key))}
    defaulted = {key: size for key, size in sizes.items() if not _spelling(fields, key)}
    if family.ffn_is_doubled and "ffn_size" in sizes:
        sizes["ffn_size"] = max(1, sizes["ffn_size"] // 2)
    sizes |= given

    def place(size: str) -> str:
        key = _spelling(fields, size) or family_table().spellings[size][0]
        return f"model.{size}" if size in given else fields.prefix + key

    ratio = fields.ratio("expansion_ratio") or family.ffn_ratio
    if ratio and "hidden_size" in sizes:
        sizes.setdefault("ffn_size", max(1, int(ratio * sizes["hidden_size"])))
    for key in REQUIRED_SIZES:
        if key not in sizes:
            remedy = f"Add it, or give `{key}` in the job's model section."
            raise UncountableError(f"gives no {key}", place=place(key), remedy=remedy)
    for condition, forced in family.sizes_if.items():
        if _holds(decoder, condition):
            sizes |= {k: sizes[v] if isinstance(v, str) else v for k, v in forced.items()} | given
    sizes.setdefault("kv_heads", sizes["heads"])
    blamed = "heads" if "heads" in given and "kv_heads" not in given else "kv_heads"
    check_kv_heads(sizes["heads"], sizes["kv_heads"], place(blamed))
    if "head_size" not in sizes:
        blamed = "hidden_size" if "hidden_size" in given else "heads"
        sizes["head_size"] = derive_head_size(sizes["hidden_size"], sizes["heads"], place(blamed))
    return sizes, defaulted


def _holds(decoder: Decoder, condition: str) -> bool:
    """Whether every flag in "this !that" is as stated."""
    for term in condition.split():
        key = term.removeprefix("!")
        flag = decoder.fields.flag(key)
        if (decoder.family.flags.get(key, False) if flag is None else flag) != (key == term):
            return False
    return True


def _count(decoder: Decoder, shape: Shape, always: str, optional: Mapping[str, str]) -> int:
    parts = {
        "norm": shape.hidden_size,
        "layernorm": 2 * shape.hidden_size,
        "head_norms": 2 * shape.head_size,
        "qk_norms": shape.query_size + shape.kv_size,
        "ffn_norm": shape.ffn_size,
        "qkv_bias": shape.query_size + 2 * shape.kv_size,
        "out_bias": shape.hidden_size,
        "mlp_bias": (shape.mlp_matrices - 1) * shape.ffn_size + shape.hidden_size,
        "head_bias": shape.vocab_size,
        "head_scalars": shape.heads,
        "scalar": 1,
        "positions": (read_size(decoder, "context") or 0) * shape.hidden_size,
        "position": shape.hidden_size,
    }
    chosen = [names for condition, names in optional.items() if _holds(decoder, condition)]
    return sum(parts[name] for name in " ".join([always, *chosen]).split())


def _sliding(decoder: Decoder, layers: int) -> tuple[int | None, int]:
    """The window, and how many layers keep to it."""
    fields, family = decoder.fields, decoder.family
    if not family.sliding or not _holds(decoder, family.sliding_if):
        return None, 0
    if fields.values.get("sliding_window") in (0, -1):
        return None, 0
    window = read_size(decoder, "window")
    if window is None:
        return None, 0
    kinds = fields.names("layer_types") or fields.names("attention_layers")
    if kinds:
        slides = [kind in ("sliding_attention", "local") for kind in kinds]
    elif family.sliding == "upper":
        first = fields.size("max_window_layers", MAX_LAYERS, least=0)
        return window, max(0, layers - (family.defaults["full_layers"] if first is None else first))
    else:
        slides = [letter == "L" for letter in _pattern(fields) or family.sliding]
    return window, sum(slides[layer % len(slides)] for layer in range(layers))


def _pattern(fields: Fields) -> str | None:
    if isinstance(pattern := fields.values.get("sliding_window_pattern"), str):
        if set(pattern) - set("LG"):
            raise fields.wrong("sliding_window_pattern", "a period, or letters such as LLLG")
        return pattern
    period = fields.size("sliding_window_pattern", MAX_LAYERS, least=0)
    return "L" * (period - 1) + "G" if period else None
