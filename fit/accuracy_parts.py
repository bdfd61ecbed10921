"""What every section of the accuracy page is made of: statistics, tables and a plot."""

import math
from typing import NamedTuple

import numpy as np

COVERED = (0.1, 0.9)  # the quantiles that bound a range

# Middle tones, which read on white and on black without knowing the page's theme.
INK = "#7d8590"
COLOURS = ("#2f81f7", "#e5761f", "#1fa37a", "#c264d9", "#d6455d", "#a39a1f")
LEFT, TOP, SIDE = 64, 16, 440


class Report(NamedTuple):
    blocks: dict[str, str]  # Markdown, by the name of its place in the page
    ranges: dict[str, tuple[float, float]]
    files: dict[str, str]  # text, by its path in the repository


def quantiles(values, shares, weights=None):
    order = np.argsort(values)
    mass = np.cumsum(np.ones(len(values)) if weights is None else np.asarray(weights)[order])
    return np.asarray(values)[order][np.searchsorted(mass, np.multiply(shares, mass[-1]))]


def range_of(ratios, weights=None, shares=COVERED):
    """Of measured over predicted. It always holds the prediction itself."""
    low, high = quantiles(ratios, shares, weights)
    return min(float(low), 1.0), max(float(high), 1.0)


def errors_of(ratios, weights=None):
    """The median and the 90th percentile, in percent, from ratios of measured over predicted."""
    errors = 100 * np.abs(1 / np.asarray(ratios) - 1)
    if weights is None:  # as the scorer takes them
        return np.median(errors), np.sort(errors)[round(0.9 * (len(errors) - 1))]
    return tuple(quantiles(errors, (0.5, 0.9), weights))


def percent(*figures):
    if not figures or None in figures:
        return ""
    return " / ".join(f"{figure:.1f}" for figure in figures) + "%"


def cell(figures, *names):
    return percent(*map(figures.get, names))


def ranges_table(ranges, names):
    lines = [[names[key], *(f"{end - 1:+.1%}" for end in ends)] for key, ends in ranges.items()]
    return table(("estimate", "from", "to"), lines)


def table(header, rows):
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, rule, *rows))


def _text(x, y, words, anchor="middle", more=""):
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"{more}>{words}</text>'


def _axes(low, high, along, quantity):
    bottom, middle = TOP + SIDE, SIDE / 2
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    for tick in (step * 10.0**power for power in powers for step in (1, 3)):
        if low <= tick <= high:
            x, y = LEFT + along(tick), bottom - along(tick)
            grid = f"M{x:.0f} {TOP}v{SIDE}M{LEFT} {y:.0f}h{SIDE}"
            yield f'<path d="{grid}" stroke="{INK}" opacity=".25"/>'
            yield _text(x, bottom + 18, f"{tick:g}")
            yield _text(LEFT - 8, y + 4, f"{tick:g}", "end")
    yield f'<path d="M{LEFT} {TOP}v{SIDE}h{SIDE}M{LEFT} {bottom}l{SIDE} -{SIDE}" fill="none" '
    yield f'stroke="{INK}"/>'
    yield _text(LEFT + middle, bottom + 40, f"measured {quantity}")
    yield _text(-TOP - middle, 18, f"predicted {quantity}", more=' transform="rotate(-90)"')


def scatter(series, quantity):
    """An SVG on log axes, from {name: [(measured, predicted)]}. The diagonal is no error."""
    values = [value for points in series.values() for point in points for value in point]
    low, high = min(values) / 1.3, max(values) * 1.3

    def along(value):
        return SIDE * math.log(value / low) / math.log(high / low)

    width, height = LEFT + SIDE + 16, TOP + SIDE + 52
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="14" fill="{INK}">',
        f"<title>Predicted against measured {quantity}</title>",
        *_axes(low, high, along, quantity),
    ]
    for at, (name, points) in enumerate(series.items()):
        dots = "".join(f"M{LEFT + along(x):.0f} {TOP + SIDE - along(y):.0f}h.1" for x, y in points)
        key_y = TOP + 20 * (at + 1)
        pen = f'stroke="{COLOURS[at]}" stroke-linecap="round"'
        lines += [
            f'<path d="{dots}" {pen} stroke-width="5" opacity=".8"/>',
            f'<path d="M{LEFT + 20} {key_y}h.1" {pen} stroke-width="9"/>',
            _text(LEFT + 32, key_y + 5, f"{name} ({len(points)})", "start"),
        ]
    return "\n".join([*lines, "</svg>"]) + "\n"
