"""Checked look-ups in a config.json's objects."""

import json
from collections.abc import Mapping

from rankplan.errors import InputError
from rankplan.spec.value import Value

_REMEDY = "Correct it, or take config.json from the checkpoint again."


class Fields(Value, frozen=True):
    """One JSON object. A getter returns None for a key that is absent or null."""

    values: Mapping[str, object]
    prefix: str = ""  # such as "text_config.", for messages

    def size(self, key: str, limit: int, least: int = 1) -> int | None:
        value = self.values.get(key)
        if value is None:
            return None
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= limit:
            raise self.wrong(key, f"a whole number from {least} to {limit:,}")
        return value

    def ratio(self, key: str) -> float | None:
        value = self.values.get(key)
        if value is None:
            return None
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1024:
            raise self.wrong(key, "a number above 0, up to 1,024")
        return value

    def flag(self, key: str) -> bool | None:
        value = self.values.get(key)
        if value is not None and not isinstance(value, bool):
            raise self.wrong(key, "true or false")
        return value

    def text(self, key: str) -> str | None:
        value = self.values.get(key)
        if value is not None and not isinstance(value, str):
            raise self.wrong(key, "text")
        return value

    def names(self, key: str) -> list[str] | None:
        value = self.values.get(key)
        if value is None:
            return None
        if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
            raise self.wrong(key, "a list of names")
        return value

    def child(self, key: str) -> "Fields | None":
        value = self.values.get(key)
        if value is None:
            return None
        if not isinstance(value, dict):
            raise self.wrong(key, "an object")
        return Fields(value, f"{self.prefix}{key}.")

    def wrong(self, key: str, expected: str) -> InputError:
        found = json.dumps(self.values.get(key))
        shown = found if len(found) <= 40 else found[:37] + "..."
        return InputError(
            f"expected {expected}, found {shown}", place=self.prefix + key, remedy=_REMEDY
        )
