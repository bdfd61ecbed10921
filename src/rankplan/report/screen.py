"""The plan in one screen of a terminal."""

import textwrap
from collections.abc import Iterable, Iterator
from typing import Literal

from rankplan.report import assumed, decision
from rankplan.report.comparison import comparison
from rankplan.report.diagram import diagram, failure_domains
from rankplan.report.violations import violation_counts, violation_rows
from rankplan.report.words import aligned, clip, figure, printable
from rankplan.spec.plan import Outcome, PlanRecord, TrainingCandidate
from rankplan.spec.value import Value

Tone = Literal["plain", "good", "bad", "warning", "heading"]

_SCREEN_LINES = 39  # the command adds a line or two about the files
_LABEL_WIDTH = 11
_LONGEST_TEXT = 600
_GLUE = "\0"  # a space that wrapping must not break; printable() lets no real NUL through


class Line(Value, frozen=True):
    text: str
    tone: Tone = "plain"


class _Detail(Value, frozen=True):
    candidates: int
    diagram_lines: int
    examples: int  # of violations, and of warnings
    spaced: bool = True
    questions: bool = True


# The first that fits is shown. The decision, remedies and defaults are never cut.
_DETAILS = (
    _Detail(6, 10, 3),
    _Detail(5, 6, 2),
    _Detail(4, 5, 2, spaced=False),
    _Detail(4, 5, 1, spaced=False, questions=False),
    _Detail(3, 3, 1, spaced=False, questions=False),
)

Lines = Iterator[Line]


def summary(outcome: Outcome, width: int = 80) -> list[Line]:
    """Lines of at most `width` characters, with no control character in them."""
    record = outcome.record
    for detail in _DETAILS:
        sections = (
            _decision(record, width),
            _cautions(outcome, detail.examples, width),
            _candidates(record, detail.candidates, width),
            _questions(record, width) if detail.questions else (),
            _placement(outcome, detail.diagram_lines, width),
            _assumptions(record, width),
        )
        lines: list[Line] = []
        for section in filter(None, map(list, sections)):
            lines += [Line("")] * (detail.spaced and bool(lines)) + section
        if len(lines) <= _SCREEN_LINES:
            break
    return lines


def _wrapped(text: str, width: int, label: str = "", tone: Tone = "plain") -> Lines:
    """`text` is printable already. A label hangs in the left margin."""
    margin = label.ljust(_LABEL_WIDTH) if label else ""
    for line in textwrap.wrap(
        text.replace(" × ", f"{_GLUE}×{_GLUE}"),
        width,
        initial_indent=margin,
        subsequent_indent=" " * len(margin),
        break_on_hyphens=False,
    ):
        yield Line(line.replace(_GLUE, " "), tone)


def _prose(text: str, width: int, label: str = "", tone: Tone = "plain") -> Lines:
    return _wrapped(clip(printable(text), _LONGEST_TEXT), width, label, tone)


def _items(label: str, items: Iterable[str], width: int) -> Lines:
    """A run-in list that breaks between its items."""
    texts = (clip(printable(item), _LONGEST_TEXT) for item in items)
    room = width - _LABEL_WIDTH - 1
    glued = (text.replace(" ", _GLUE) if len(text) <= room else text for text in texts)
    return _wrapped("; ".join(glued), width, label)


def _list(label: str, texts: Iterable[str], width: int, tone: Tone = "plain") -> Lines:
    for at, text in enumerate(texts):
        yield from _prose(text, width, " " if at else label, tone)


def _decision(record: PlanRecord, width: int) -> Lines:
    yield from _prose(decision.headline(record), width, tone="good" if record.selected else "bad")
    yield from _prose(decision.binding(record), width, tone="bad")
    yield from _prose(decision.subject(record), width)
    yield from _prose(record.rationale, width, "Why")
    yield from _prose(decision.usage(record), width, "Uses")
    figures = decision.estimates(record)
    yield from _items("Estimated", (f"{name} {value}" for name, value in figures), width)
    if isinstance(chosen := record.chosen, TrainingCandidate):
        for label, parts in (
            ("  GiB", chosen.memory_breakdown_gib),
            ("  s", chosen.time_breakdown_s),
        ):
            shares = decision.shares(parts)
            yield from _items(label, (f"{name} {figure(size)}" for name, size, _ in shares), width)
    if record.selected is None:
        remedies = [f"- {remedy.message}" for remedy in record.remedies]
        yield from _list("Remedies", remedies or ["No single change that was tried passes."], width)


def _cautions(outcome: Outcome, examples: int, width: int) -> Lines:
    record = outcome.record
    if counts := violation_counts(record):
        yield from _prose(" ".join(counts), width, "Violations", "warning")
        rows, left_out = violation_rows(outcome, examples, width=30)
        where = [f"{groups}: {nodes} ({leaves})" for groups, nodes, leaves in rows]
        more = [f"and {left_out:,} more, in parallelism-plan.json"] * bool(left_out)
        yield from _list(" ", where + more, width)
    yield from _list("Unjudged", (each.message for each in record.unjudged), width, "warning")
    warnings = list(record.warnings[:examples])
    if left_out := len(record.warnings) - len(warnings):
        warnings.append(f"and {left_out:,} more, in parallelism-plan.json")
    yield from _list("Warnings", warnings, width, "warning")


def _candidates(record: PlanRecord, most: int, width: int) -> Lines:
    rows, figures = comparison(record, most, wide=False)
    for at, row in enumerate(aligned(rows, figures)):
        yield Line(clip(printable("  ".join(row).rstrip()), width), "plain" if at else "heading")


def _questions(record: PlanRecord, width: int) -> Lines:
    for each in record.questions:
        # When nothing passes, the last answer is the rationale, which stands above.
        if each.answer not in record.rationale or len(each.answer) < width // 2:
            yield from _prose(f"{each.question} {each.answer}", width)


def _placement(outcome: Outcome, most_lines: int, width: int) -> Lines:
    if placement := outcome.placement:
        yield from _prose(failure_domains(outcome, placement), width, tone="heading")
        yield from (Line(clip(line, width)) for line in diagram(outcome, placement, most_lines))
        yield from _list("Note", outcome.record.placement.notes, width)


def _assumptions(record: PlanRecord, width: int) -> Lines:
    given = record.assumptions
    for source in ("measured", "assumed"):
        items = [
            f"{name} {assumed.link_figures(link)}"
            for name, link in given.links.items()
            if link.source == source
        ]
        if source == "assumed":
            items += [f"{each.key} = {each.value}" for each in given.defaults]
        yield from _items(source.capitalize(), items, width)
    yield from _items("To measure", (what for what, _ in assumed.unmeasured(record)), width)
