"""A number with its noun, and a list cut short, for messages."""

from collections.abc import Sequence


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listed(items: Sequence[object], most: int = 5) -> str:
    """Such as "a, b and 3 more"."""
    return and_more(", ".join(map(str, items[:most])), len(items) - most)


def and_more(shown: str, left_out: int) -> str:
    return f"{shown} and {left_out:,} more" if left_out > 0 else shown
