"""Line charts as SVG, which need no script."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

Point = tuple[float, float]

_WIDTH, _HEIGHT = 560, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 538, 12, 226
_MOST_TICKS, _MOST_DOTS = 6, 16


@dataclass(frozen=True)
class Line:
    label: str
    colour: str
    runs: Sequence[Sequence[Point]]
    """The line is broken between them."""


def chart(title: str, x_label: str, lines: Sequence[Line], x_ticks: Mapping[float, str] | None = None) -> str:
    """Both axes start at 0. With no points there is no chart."""
    points = [point for line in lines for run in line.runs for point in run]
    if not points:
        return ""
    across = x_ticks or _ticks(max(x for x, _ in points))
    up = _ticks(max(y for _, y in points))

    def left(x: float) -> str:
        return f"{_LEFT + x / max(across) * (_RIGHT - _LEFT):.1f}"

    def top(y: float) -> str:
        return f"{_BOTTOM - y / max(up) * (_BOTTOM - _TOP):.1f}"

    shapes = [
        f'<path class="grid" d="M{_LEFT} {top(y)}H{_RIGHT}"/>'
        f'<text x="{_LEFT - 8}" y="{top(y)}" dy="4" text-anchor="end">{label}</text>'
        for y, label in up.items()
    ]
    shapes += [
        f'<text x="{left(x)}" y="{_BOTTOM + 18}">{escape(label)}</text>' for x, label in across.items()
    ]
    shapes.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 6}">{escape(x_label)}</text>')
    for line in lines:
        for run in line.runs:
            path = " ".join(f"{left(x)},{top(y)}" for x, y in run)
            shapes.append(f'<polyline stroke="{line.colour}" points="{path}"/>')
            shapes += [
                f'<circle fill="{line.colour}" cx="{left(x)}" cy="{top(y)}" r="3">'
                f"<title>{escape(line.label)}: {y:,.2f}</title></circle>"
                for x, y in (run if len(run) == 1 or sum(map(len, line.runs)) <= _MOST_DOTS else ())
            ]
    legend = "".join(
        f'<span><svg viewBox="0 0 2 2" aria-hidden="true"><circle fill="{line.colour}" cx="1" cy="1" r="1"/>'
        f"</svg>{escape(line.label)}</span>"
        for line in lines
    )
    return (
        f'<figure class="card"><figcaption><h2>{escape(title)}</h2>{legend}</figcaption>'
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}" text-anchor="middle">'
        f"{''.join(shapes)}</svg></figure>"
    )


def _ticks(highest: float) -> dict[float, str]:
    """Round numbers from 0 to `highest` or just past it."""
    highest = highest or 1
    power = 10 ** math.floor(math.log10(highest / _MOST_TICKS))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * _MOST_TICKS >= highest)
    return {gap * count: f"{gap * count:,.10g}" for count in range(math.ceil(highest / gap) + 1)}
