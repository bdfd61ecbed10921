"""How far off a prediction may be, from the errors on published runs."""

import functools
from importlib import resources

import msgspec

from rankplan.search.training.ranking import Entry
from rankplan.search.training.timing import SIMPLER_WITHIN
from rankplan.spec.plan import Range
from rankplan.spec.value import Value


class Errors(Value, frozen=True, kw_only=True):
    """Ranges of measured over predicted. See data/errors.toml."""

    step_time: Range
    memory: Range
    same_sweep: Range
    other_scale: Range
    difference: Range  # of two layouts of one job


@functools.cache
def load_errors() -> Errors:
    text = resources.files("rankplan").joinpath("data/errors.toml").read_bytes()
    return msgspec.convert(msgspec.toml.decode(text)["training"], Errors)


def step_range_s(entry: Entry, spread: Range) -> Range | None:
    if entry.basis == "measured":
        return None
    step_s = entry.step_s
    return min(max(step_s * spread[0], entry.peak_s), step_s), step_s * spread[1]


def memory_range_gib(memory_gib: float) -> Range:
    low, high = load_errors().memory
    return memory_gib * low, memory_gib * high


def too_close(entry: Entry, top: Entry) -> bool:
    """An error that both layouts share cancels out, so their ranges would say too little."""
    both_measured = entry.basis == top.basis == "measured"
    margin = 1 + SIMPLER_WITHIN if both_measured else load_errors().difference[1]
    return entry.step_s <= top.step_s * margin
