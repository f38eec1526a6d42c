"""Small charts as inline SVG, which takes its colours from the page's style."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike, NDArray

Range = tuple[float, float]
_LEFT, _RIGHT, _TOP, _BOTTOM = 42, 346, 10, 180
_MOST_POINTS = 150


def line_chart(
    series: Mapping[str, ArrayLike], x_label: str = "", y_range: Range | None = None
) -> Markup:
    """One line for each name, through its (x, y) points, with a legend."""
    lines = {name: _thinned(points) for name, points in series.items()}
    every = np.concatenate([np.zeros((1, 2)), *lines.values()])
    x_range = (0, every[:, 0].max() or 1)
    y_range = y_range or (0, every[:, 1].max() * 1.05 or 1)
    marks, legend = [_grid(y_range)], []
    for tick in _ticks(x_range):
        marks.append(_x_tick(_place(tick, x_range, _LEFT, _RIGHT), _short(tick)))
    for index, (name, points) in enumerate(lines.items()):
        xs = _place(points[:, 0], x_range, _LEFT, _RIGHT)
        ys = _place(points[:, 1], y_range, _BOTTOM, _TOP)
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
        if path:  # the closing "h0" makes a lone point visible
            style = f"line s{index % 6}" + " lone" * (len(points) == 1)
            marks.append(Markup('<path class="{}" d="M{}h0"/>').format(style, path))
        legend.append(Markup('<span class="key s{}">{}</span>').format(index % 6, name))
    return _svg(marks, x_label) + Markup('<p class="legend">{}</p>').format(Markup().join(legend))


def histogram(labels: Sequence[str], counts: ArrayLike, x_label: str = "") -> Markup:
    """One column for each label."""
    heights = np.asarray(counts, dtype=np.float64)
    y_range = (0, max(heights.max(initial=0) * 1.05, 1))
    pitch = (_RIGHT - _LEFT) / max(len(labels), 1)
    label_every = math.ceil((max(map(len, labels), default=0) + 1) * 6 / pitch)
    column = Markup(
        '<rect class="s0" x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}" rx="1.5">'
        "<title>{}: {:,g}</title></rect>"
    )
    marks = [_grid(y_range)]
    for index, (label, height) in enumerate(zip(labels, heights, strict=True)):
        left, top = _LEFT + (index + 0.08) * pitch, _place(height, y_range, _BOTTOM, _TOP)
        marks.append(column.format(left, top, pitch * 0.84, _BOTTOM - top, label, height))
        if index % label_every == 0:
            marks.append(_x_tick(left + pitch * 0.42, label))
    return _svg(marks, x_label)


def sparkline(curves: NDArray[np.float64]) -> Markup:
    """Rows of values in 0..1, as filled curves the height of a line of text."""
    area = Markup('<path class="s{}" d="M0,100 {} V100"/>')
    heights = (100 - 100 * curves).round().astype(int).tolist()
    paths = (" ".join(f"{x},{y}" for x, y in enumerate(row)) for row in heights)
    marks = Markup().join(area.format(index, path) for index, path in enumerate(paths))
    frame = '<svg class="spark" viewBox="0 0 {} 100" preserveAspectRatio="none">{}</svg>'
    return Markup(frame).format(curves.shape[1] - 1, marks)


def _thinned(points: ArrayLike) -> NDArray[np.float64]:
    """The finite points; a long line becomes the means of its stretches."""
    line = np.asarray(points, dtype=np.float64).reshape(-1, 2)
    line = line[np.isfinite(line).all(axis=1)]
    if len(line) <= _MOST_POINTS:
        return line
    return np.array([stretch.mean(axis=0) for stretch in np.array_split(line, _MOST_POINTS)])


def _place(values: ArrayLike, span: Range, start: float, end: float) -> NDArray[np.float64]:
    return start + np.interp(np.asarray(values), span, (0, 1)) * (end - start)


def _ticks(span: Range) -> list[float]:
    """At most six round values."""
    low, high = span
    decade = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(decade * factor for factor in (1, 2, 5, 10) if (high - low) / decade / factor < 6)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]


def _short(value: float) -> str:
    return f"{value / 1000:g}k" if value >= 10_000 else f"{value:g}"


def _grid(y_range: Range) -> Markup:
    rule = Markup(
        '<path class="grid" d="M{0},{2:.1f}H{1}"/>'
        '<text x="{0}" y="{2:.1f}" dx="-6" dy="4" text-anchor="end">{3}</text>'
    )
    return Markup().join(
        rule.format(_LEFT, _RIGHT, _place(tick, y_range, _BOTTOM, _TOP), _short(tick))
        for tick in _ticks(y_range)
    )


def _x_tick(x: ArrayLike, text: str) -> Markup:
    return Markup('<text x="{:.1f}" y="{}">{}</text>').format(x, _BOTTOM + 15, text)


def _svg(marks: Sequence[Markup], x_label: str) -> Markup:
    return Markup(
        '<svg class="chart" viewBox="0 0 360 216" role="img" text-anchor="middle">{}'
        '<text x="{}" y="212">{}</text></svg>'
    ).format(Markup().join(marks), (_LEFT + _RIGHT) / 2, x_label)
