"""What a step assumed or found doubtful, carried beside its result."""

from collections.abc import Collection
from difflib import get_close_matches

from rankplan.spec.value import Default

# An assumed figure, or the text of a warning.
Notes = tuple[Default | str, ...]


def suggestion(text: str, known: Collection[str]) -> str:
    """A sentence that offers the nearest known names, or all of them when none is near."""
    wanted = text.strip().lower()[:80]
    near = [name for name in known if wanted and wanted in name][:3]
    near = near or get_close_matches(wanted, known, n=1)
    return f"Did you mean {' or '.join(near)}?" if near else f"Known: {', '.join(known)}."
