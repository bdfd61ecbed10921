"""Constants that are fitted to measurements.

data/NAME.toml says what each means, its physical range, its source, and the prior that it keeps
where no measurement speaks. A script in fit/ writes the fitted values to data/NAME_fitted.toml.
"""

import functools
from collections.abc import Mapping
from typing import Any

import msgspec

from rankplan.catalog import data_file
from rankplan.spec.value import Value

ANY = "any"
Fitted = Mapping[str, Mapping[str, Any]]  # by constant, then by generation, framework or ANY


class Constant(Value, frozen=True, kw_only=True, forbid_unknown_fields=True):
    meaning: str
    source: str
    range: tuple[float, float]
    prior: float | dict[str, float]  # a mapping has an entry for ANY
    by: str | None = None  # what it may differ by

    def key(self, kinds: Mapping[str, str | None]) -> str:
        return (kinds[self.by] if self.by else None) or ANY

    def prior_of(self, key: str) -> float:
        return self.prior.get(key, self.prior[ANY]) if isinstance(self.prior, dict) else self.prior


@functools.cache
def described(table: str) -> dict[str, Constant]:
    return msgspec.convert(data_file(table), dict[str, Constant])


@functools.cache
def fitted(table: str) -> Fitted:
    return data_file(f"{table}_fitted")


def values(
    table: str, kinds: Mapping[str, str | None], fit: Fitted | None = None
) -> dict[str, Any]:
    """Every constant of a table, for one GPU generation and framework, say."""
    fit = fitted(table) if fit is None else fit
    return {
        name: fit.get(name, {}).get(key := constant.key(kinds), constant.prior_of(key))
        for name, constant in described(table).items()
    }
