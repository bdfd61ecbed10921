"""One limit of a framework."""

from rankplan.spec.placement import Bools
from rankplan.spec.value import Value


class Rule(Value, frozen=True, eq=False):
    broken: Bools
    message: str  # may name the fields of a Layout in braces
