"""A number with its noun or its letter, and a list cut short, for messages."""

from collections.abc import Sequence


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def abbreviated(count: int) -> str:
    """Such as "70.55B"."""
    for size, letter in ((10**12, "T"), (10**9, "B"), (10**6, "M"), (10**3, "K")):
        if count >= size:
            return f"{count / size:.4g}{letter}"
    return str(count)


def listed(items: Sequence[object], most: int = 5) -> str:
    """Such as "a, b and 3 more"."""
    return and_more(", ".join(map(str, items[:most])), len(items) - most)


def and_more(shown: str, left_out: int) -> str:
    return f"{shown} and {left_out:,} more" if left_out > 0 else shown
