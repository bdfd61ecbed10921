"""A model's experts, from the sizes that the job and the config give."""

from collections.abc import Callable, Mapping

from rankplan.errors import InputError
from rankplan.readers.models.section import EXPERT_LIMITS, ModelSection, given_sizes
from rankplan.spec.model import Experts


def asks_for_experts(section: ModelSection) -> str | None:
    """The first of the job's keys that a dense model cannot have."""
    given = given_sizes(section, EXPERT_LIMITS)
    dense = {"experts": 1, "experts_per_token": 1}
    keys = dense if "experts" in given else given  # one expert makes the other sizes moot
    return next((key for key in keys if given.get(key, 0) > dense.get(key, 0)), None)


def build_experts(
    section: ModelSection, sizes: Mapping[str, int], place: Callable[[str], str]
) -> Experts | None:
    """`sizes` are the whole model's, the job's own among them. `place` says where one is from."""
    count, per_token = sizes.get("experts", 0), sizes.get("experts_per_token")
    if not count or section.experts == 1:
        if key := asks_for_experts(section):
            raise InputError(
                "is for a model with experts, and this one has none",
                place=f"model.{key}",
                remedy="Give `experts` above 1, or remove it.",
            )
        return None
    if not per_token:
        raise InputError(
            f"is needed with {count} experts",
            place=place("experts_per_token"),
            remedy="Give `experts_per_token` in the job's model section: how many a token visits.",
        )
    if per_token > count:
        is_count_new = section.experts and not section.experts_per_token
        raise InputError(
            f"a token cannot visit {per_token} of {count} experts",
            place=place("experts" if is_count_new else "experts_per_token"),
            remedy="Correct one of them: `experts_per_token` is at most `experts`.",
        )
    dense_layers = sizes.get("dense_layers", 0)
    if dense_layers >= sizes["layers"]:
        is_depth_new = section.layers and section.dense_layers is None
        raise InputError(
            f"none of {sizes['layers']} layers has experts, as the first {dense_layers} are dense",
            place=place("layers" if is_depth_new else "dense_layers"),
            remedy="Give fewer `dense_layers` than `layers`, or `experts: 1` for a dense model.",
        )
    width = sizes.get("expert_ffn_size") or sizes["ffn_size"]
    shared = sizes["shared_experts"] * width if "shared_experts" in sizes else None
    return Experts(
        count=count,
        per_token=per_token,
        ffn_size=width,
        shared_ffn_size=sizes.get("shared_ffn_size", 0) if shared is None else shared,
        dense_layers=dense_layers,
    )
