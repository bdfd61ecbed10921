"""Takes long runs of plain list items out of YAML, as its parser needs 80 µs for each item."""

import re

# By the offset and text of a run's first item: those taken out after it, each with its line.
Runs = dict[tuple[int, str], list[tuple[int, str]]]

_WORD = r"\w[\w.-]*+"
_SHORTEST = 64
# The first and the last item stay, so that the parser sees what stands around the run.
_RUN = (
    rf"(?m)^( *+- )({_WORD})((?:\n\1{_WORD}$){{{_SHORTEST},}})(?=\n\1\w)"
    rf"|(?<=[\[,])([ \n]*+)({_WORD})((?:,[ \n]*+{_WORD}){{{_SHORTEST},}})(?=,[ \n]*+\w)"
)


def without_runs(text: str) -> tuple[str, Runs]:
    """Lines keep their numbers. Only the parser can tell whether a run was really in a list."""
    parts: list[str] = []
    runs: Runs = {}
    done, removed, line = 0, 0, 1
    for match in re.finditer(_RUN, text):
        first, middle = (2, 3) if match[2] else (5, 6)
        line += text.count("\n", done, match.start(middle))
        items = runs[match.start(first) - removed, match[first]] = []
        for gap, word in re.findall(rf"(\W++)({_WORD})", match[middle]):
            line += gap.count("\n")
            items.append((line, word))
        breaks = "\n" * match[middle].count("\n")
        parts += (text[done : match.start(middle)], breaks)
        done, removed = match.end(), removed + len(match[middle]) - len(breaks)
    return "".join(parts) + text[done:], runs
