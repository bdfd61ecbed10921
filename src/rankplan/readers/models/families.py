"""The table of decoder families in data/families.toml."""

import functools
from typing import Any

import msgspec

from rankplan.catalog import data_file
from rankplan.spec.value import Value


class Family(Value, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How one model_type builds its layers. The data file explains each field."""

    gated_mlp: bool
    layer: str
    outer: str
    expert: str = ""
    layer_if: dict[str, str] = msgspec.field(default_factory=dict)
    outer_if: dict[str, str] = msgspec.field(default_factory=dict)
    sizes_if: dict[str, dict[str, int | str]] = msgspec.field(default_factory=dict)
    defaults: dict[str, int] = msgspec.field(default_factory=dict)
    flags: dict[str, bool] = msgspec.field(default_factory=dict)
    ffn_ratio: float | None = None
    ffn_is_doubled: bool = False
    sliding: str = ""
    sliding_if: str = ""
    left_out: str = ""
    aliases: tuple[str, ...] = ()

    @property
    def has_experts(self) -> bool:
        return "experts" in self.defaults

    @property
    def has_latent(self) -> bool:
        return "kv_rank" in self.defaults


class Table(Value, frozen=True, kw_only=True):
    families: dict[str, Family]  # by model_type, aliases included
    spellings: dict[str, tuple[str, ...]]
    wrapped: dict[str, str]


@functools.cache
def family_table() -> Table:
    data = data_file("families")
    rows: dict[str, dict[str, Any]] = {}
    for name, row in data["family"].items():
        base = rows.get(row.pop("like", None), {})
        rows[name] = base | {"aliases": [], "left_out": ""} | row
    data["families"] = {key: row for name, row in rows.items() for key in (name, *row["aliases"])}
    return msgspec.convert(data, Table)
