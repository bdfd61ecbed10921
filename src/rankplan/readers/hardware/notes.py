"""What a step assumed or found doubtful, carried beside its result."""

from rankplan.spec.value import Default

# An assumed figure, or the text of a warning.
Notes = tuple[Default | str, ...]
