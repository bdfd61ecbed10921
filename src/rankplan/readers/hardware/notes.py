"""What a step assumed or found doubtful, carried beside its result."""

from collections.abc import Collection, Sequence
from difflib import get_close_matches

from rankplan.hostlist import compress
from rankplan.spec.value import Default

# An assumed figure, or the text of a warning.
Notes = tuple[Default | str, ...]

_NAMES_SHOWN = 12
_LIST_WIDTH = 120


def some_names(names: Sequence[str]) -> str:
    """A hostlist that is short enough for a message."""
    shown = list(names[:_NAMES_SHOWN])
    while len(shown) > 1 and len(compress(shown)) > _LIST_WIDTH:  # cloud names do not compress
        shown.pop()
    rest = len(names) - len(shown)
    return compress(shown) + (f" and {rest:,} more" if rest else "")


def suggestion(text: str, known: Collection[str]) -> str:
    """A sentence that offers the nearest known names, or all of them when none is near."""
    wanted = text.strip().lower()[:80]
    near = [name for name in known if wanted and wanted in name][:3]
    near = near or get_close_matches(wanted, known, n=1)
    return f"Did you mean {' or '.join(near)}?" if near else f"Known: {', '.join(known)}."
