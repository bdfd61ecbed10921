"""Values as small numbers, so that arrays can stand for them."""

from collections.abc import Hashable, Iterable
from typing import TypeVar

import numpy as np

from rankplan.spec.placement import Ints

Key = TypeVar("Key", bound=Hashable)


def numbered(keys: Iterable[Key]) -> tuple[list[Key], Ints]:
    """The distinct keys in the order of their first use, and each key's index among them."""
    seen: dict[Key, int] = {}
    numbers = [seen.setdefault(key, len(seen)) for key in keys]
    return list(seen), np.array(numbers, dtype=np.int64)
